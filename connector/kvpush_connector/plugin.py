"""The vLLM plugin, which runs in each of vLLM's processes, with any connector."""

import contextlib

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.last_error import keep_fatal_errors
from kvpush_connector.secure_sockets import secure_vllms_side_channel
from kvpush_connector.start_stage import follow_vllms_log
from kvpush_connector.vllm_adapter.lora import teach_ranks_to_add_adapters


def register() -> None:
    keep_fatal_errors()
    follow_vllms_log()
    secure_vllms_side_channel()
    with contextlib.suppress(UnknownVllm):  # a stock connector then runs without model.adapters
        check_vllm_version()
        teach_ranks_to_add_adapters()
