"""No two requests can wait on each other's blocks, in whatever order they reach the two engines."""

from hypothesis import given
from hypothesis import strategies as st

from kvpush_connector.engine.admission import Admission

CACHE = 100


def finishes(sizes, decode_order, spare):
    """Both engines admit in their own order. A handoff frees its blocks only once it has them on both."""
    on_prefill, on_decode, left = set(), set(), set(range(len(sizes)))
    admission = Admission(spare, lambda request: request in left and request not in on_decode)

    def fits(request, held):
        return sum(sizes[each] for each in held) + sizes[request] <= CACHE

    for _ in range(2 * len(sizes) + 1):
        for request in sorted(left - on_prefill):
            if admission.may_start(request, sizes[request]):
                if not fits(request, on_prefill):
                    break
                on_prefill.add(request)
                admission.started(request, sizes[request])
        for request in (each for each in decode_order if each in left - on_decode):
            if not fits(request, on_decode):
                break
            on_decode.add(request)
        done = on_prefill & on_decode
        for held in (left, on_prefill, on_decode):
            held -= done
    return not left


@given(st.data(), st.integers(1, CACHE))
def test_every_request_ends(data, longest):
    sizes = data.draw(st.lists(st.integers(1, longest), max_size=8))
    assert finishes(sizes, data.draw(st.permutations(range(len(sizes)))), spare=CACHE - longest)


def test_with_no_limit_two_large_prompts_would_wait_for_ever():
    assert not finishes([60, 60], [1, 0], spare=2 * CACHE)
