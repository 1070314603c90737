"""One posted NIXL transfer, and when its handle may be released. It does not import vLLM."""

import logging

from kvpush_connector.transport.agent import TransferState
from kvpush_connector.vllm_adapter.protocols import NixlAgent

log = logging.getLogger("vllm.kvpush")


class NixlTransfer:
    """Posts a transfer. Its holder must poll it until it ends, because dropping it would release the handle."""

    size, descriptors, post_seconds = 0, 0, 0.0

    def __init__(self, agent: NixlAgent, handle: object, is_libfabric: bool) -> None:
        self._agent, self._handle = agent, handle
        try:
            self.was_posted = agent.transfer(handle) != "ERR"
        except Exception as error:
            log.warning("kvpush: NIXL could not post a transfer: %r", error)
            self.was_posted = False
        # A LIBFABRIC post that fails may have started some of its parts, and NIXL then never says when they end.
        self._is_unknowable = is_libfabric and not self.was_posted

    def poll(self) -> TransferState:
        if self._is_unknowable:
            return TransferState.RUNNING
        try:
            state = self._agent.check_xfer_state(self._handle)
            if state == "PROC":
                return TransferState.RUNNING
            if state == "DONE":
                done = self._agent.get_xfer_telemetry(self._handle)
                self.size, self.descriptors, self.post_seconds = (
                    done.totalBytes,
                    done.descCount,
                    done.postDuration / 1e6,
                )
        except Exception as error:  # LIBFABRIC reports an error only once every part has ended
            log.debug("kvpush: NIXL reports %r", error)
            state = "ERR"
        try:
            self._agent.release_xfer_handle(self._handle)
        except Exception:  # UCX refuses while it cannot stop the write
            return TransferState.RUNNING
        return TransferState.DONE if state == "DONE" and self.was_posted else TransferState.FAILED
