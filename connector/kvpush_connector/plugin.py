"""The vLLM plugin, which runs in each of vLLM's processes, with any connector."""

from kvpush_connector.last_error import keep_fatal_errors
from kvpush_connector.secure_sockets import secure_vllms_side_channel


def register() -> None:
    keep_fatal_errors()
    secure_vllms_side_channel()
