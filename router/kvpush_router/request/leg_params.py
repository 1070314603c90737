"""Adds to a leg's transfer parameters what its endpoint should know of the request, whatever the kind of leg."""

from kvpush_connector.transfer_params import TransferParams
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.placement import Placement, Split


def describe_request(params: TransferParams, request: ApiRequest, endpoint: Endpoint, placement: Placement) -> None:
    if not (endpoint.runs_kvpush and request.facts.generates):
        return
    params.goes_first, params.leaves_slots = request.goes_first, bool(request.facts.tenant)
    if not endpoint.reports_cache:
        return
    params.anchors = request.anchors
    if endpoint is placement.computes_prompt:
        params.new_share = placement.new_share
        params.prefix_from = placement.lender.peer if placement.lender and not params.do_remote_prefill else None
        params.gives_up_copy = isinstance(placement, Split) and placement.gives_up_copy
