from rich.console import Console

from kvpush_cli.status_view import draw, summarise
from kvpush_common.plan import PairState, PlannedPair, plan_of

RESOURCE = {
    "metadata": {"name": "qwen", "namespace": "models"},
    "spec": {"model": {"uri": "hf://Qwen/Qwen3-32B"}, "pairing": {"policy": "Latency"}},
    "status": {
        "conditions": [{"type": "Degraded", "status": "True", "reason": "Why", "message": "[/bold] stays text"}]
    },
}


def drawn(decodes, fixed_seconds=0.002, seconds_per_token=1e-4):
    pairs = {("qwen-prefill-0", f"qwen-decode-{n}"): PlannedPair(1 / decodes) for n in range(decodes)}
    pairs["qwen-prefill-0", "qwen-decode-1"] = PlannedPair(0, PairState.SLOW, 4, 4, fixed_seconds, seconds_per_token)
    console = Console(width=100)
    with console.capture() as captured:
        console.print(
            draw(summarise(RESOURCE, plan_of(pairs, typical_tokens=1000, bytes_per_token=1e5)), console.width)
        )
    return captured.get()


def test_the_matrix_shows_weight_state_latency_and_bandwidth():
    text = drawn(2)
    for expected in ("decode-0", "50% active", "not measured", "0% slow", "102.0 ms 1.00 GB/s", "[/bold] stays text"):
        assert expected in text


def test_a_time_below_a_millisecond_keeps_two_digits():
    assert "0.043 ms" in drawn(2, 0.00002, 2.3e-8)


def test_a_matrix_too_wide_becomes_a_list_with_the_worst_first():
    text = drawn(50)
    assert text.index("slow") < text.index("active")
    assert "and 10 more" in text
