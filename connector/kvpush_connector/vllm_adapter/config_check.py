"""Runs vLLM's own parser and config checks, in a pod that has no GPU."""

import argparse
import difflib
import re
from typing import NoReturn

from kvpush_connector.contract import Layout
from kvpush_connector.vllm_adapter.layout import read_layout

# An error with any of these words may be only for want of a GPU, or of the connector and the supervisor's flags. So it
# proves nothing about the engine.
NEEDS_A_GPU = re.compile(
    r"(?i)cuda(?! array)|gpu|device|platform|\bcpu\b|rocm|nvidia|triton|install|be inspected|\.so\b"
    r"|kv.transfer|hybrid kv|data.parallel.(rank|external)|external.(lb|load)|nnodes"
)


class BadFlags(Exception):
    pass


class BadConfig(Exception):
    pass


def check_config(arguments: list[str]) -> Layout | None:
    """Takes the arguments of `vllm serve`. Returns None if vLLM cannot get to the end of its checks here."""
    try:
        return _check(arguments)
    except BadFlags:
        raise
    except Exception as error:
        cause = _cause(error)
        if isinstance(error, ValueError) and not NEEDS_A_GPU.search(cause):
            raise BadConfig(cause) from error
        print(f"kvpush: vLLM's checks stopped early, for want of a GPU: {type(error).__name__}: {cause}", flush=True)
        return None


def _check(arguments: list[str]) -> Layout:
    _use_a_platform_with_no_limits()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        if "invalid choice: 'cuda'" in message:  # a flag's choices may follow the platform
            raise ValueError(message)
        raise BadFlags(message + _suggestion(message, list(serve._option_string_actions)))

    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = serve.error = refuse
    flags: argparse.Namespace = parser.parse_args(["serve", *arguments])
    try:
        command.validate(flags)
    except (TypeError, KeyError) as error:  # as vLLM reports flags that do not go together
        raise BadFlags(str(error)) from error
    flags.model, flags.kv_transfer_config = flags.model_tag, None  # the connector needs NIXL, and so a GPU's driver
    return read_layout(AsyncEngineArgs.from_cli_args(flags).create_engine_config())


def _use_a_platform_with_no_limits() -> None:
    """vLLM finds no platform here. Its CPU platform would refuse much that a GPU can do, such as an FP8 cache."""
    from vllm import platforms

    if platforms.current_platform.is_unspecified():
        type(platforms.current_platform).device_type = "cpu"


def _suggestion(message: str, known: list[str]) -> str:
    unknown = re.findall(r"(?<!\S)--[-\w]+", message) if message.startswith("unrecognized") else []
    close = [match for flag in unknown for match in difflib.get_close_matches(flag, known, 1, 0.8)]
    return f". Did you mean {' and '.join(close)}?" if close else ""


def _cause(error: Exception) -> str:
    """pydantic's own text repeats the input, which may hold a token."""
    parts = [each["msg"] for each in error.errors()] if hasattr(error, "errors") else [str(error)]
    return " ".join(" ".join(parts).replace("Value error, ", "").split())
