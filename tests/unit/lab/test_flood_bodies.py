import contextlib
import tracemalloc

import pytest

from kvpush_lab.scenarios.flood_bodies import KINDS
from kvpush_router.codecs import routes
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.parsing import parse_body
from kvpush_router.errors import BadRequest

MIB = 2**20


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.endswith("gzip")])
def test_no_body_takes_much_more_memory_to_parse_than_one_copy_of_the_largest(kind):
    body = KINDS[kind](63 * MIB)
    route = next(each for each in routes.ROUTES if each.path == body.api)
    tracemalloc.start()
    try:
        with pytest.raises(BadRequest, match="sequences") if body.status == 400 else contextlib.nullcontext():
            parse_body(route.codec, body.data, Envelope(tenant="a"))
        assert tracemalloc.get_traced_memory()[1] < 100 * MIB
    finally:
        tracemalloc.stop()
