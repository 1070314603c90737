"""Every route, server flag and header of each qualified vLLM has been thought about. It reads vLLM's source."""

import ast
import re
from pathlib import Path

import pytest

from kvpush_connector.compatibility import QUALIFIED_VERSIONS
from kvpush_lab import paths
from kvpush_lab.fetch.engine import chosen_vllm, fetch_engine, vllm_overlay
from kvpush_operator.api.reserved import OWNED_FLAGS
from tests.support.tiers import tier
from tests.support.vllm_routes import unclassified

MANUAL = (paths.CHECKOUT / "docs" / "vllm-api.md").read_text()
FLAG_CLASSES = ("BaseFrontendArgs", "FrontendArgs")
ROUTE_MAKERS = {"get", "post", "put", "patch", "delete", "head", "options", "websocket", "api_route", "mount"}
ROUTE_MAKERS |= {"add_api_route", "add_route", "Mount"}
# These shape a prompt, an answer's body or the engine's own log, so the router has no part in them.
WITHIN_THE_ENGINE = """
    lora_modules chat_template chat_template_content_format trust_request_chat_template trust_request_mm_kwargs
    default_chat_template_kwargs reasoning_effort_map response_role return_tokens_as_token_ids enable_auto_tool_choice
    exclude_tools_when_tool_choice_none tool_call_parser tool_parser_plugin tool_strict_level tool_server max_log_len
    enable_prompt_tokens_details enable_force_include_usage enable_log_outputs enable_log_deltas log_error_stack
    anthropic_disabled_thinking_effort fingerprint_mode fingerprint_value max_tokenize_tokens uvicorn_log_level
    disable_access_log_for_endpoints endpoint_plugin_stop_timeout
"""


@pytest.fixture(scope="module", params=list(dict.fromkeys([*QUALIFIED_VERSIONS, chosen_vllm()])))
def sources(request):
    with tier():
        fetch_engine()
        folder = Path(
            vllm_overlay(request.param).get("PYTHONPATH") or next(paths.ENGINE_ENV.glob("lib/*/site-packages"))
        )
    return [file.read_text() for file in (folder / "vllm" / "entrypoints").rglob("*.py")]


def nodes(sources, kind, hint):
    return [
        node for text in sources if re.search(hint, text) for node in ast.walk(ast.parse(text)) if type(node) is kind
    ]


def test_each_route_is_served_or_withheld(sources):
    calls = nodes(sources, ast.Call, "fastapi|starlette")
    makers = (call for call in calls if call.args and ast.unparse(call.func).rpartition(".")[2] in ROUTE_MAKERS)
    routes = {path for call in makers if str(path := getattr(call.args[0], "value", "")).startswith("/")}
    assert len(routes) > 60 and "/v1/chat/completions" in routes
    assert unclassified(routes) == []


def test_each_server_flag_is_refused_or_in_the_manual_or_has_no_bearing_on_http(sources):
    classes = (each for each in nodes(sources, ast.ClassDef, "FrontendArgs") if each.name in FLAG_CLASSES)
    names = {line.target.id for each in classes for line in each.body if type(line) is ast.AnnAssign}
    flags = {f"--{name.replace('_', '-')}" for name in names - set(WITHIN_THE_ENGINE.split())}
    assert len(flags) > 30
    assert flags - set(" ".join(OWNED_FLAGS.values()).split()) - set(re.findall(r"`(--[\w-]+)`", MANUAL)) == set()


def test_each_header_that_it_reads_is_in_the_manual(sources):
    patterns = r'headers(?:\.get\(|\[)\s*"([\w-]+)"', r'HEADER\w* = "([\w-]+)"'
    headers = {name.lower() for text in sources for pattern in patterns for name in re.findall(pattern, text)}
    assert "x-vllm-priority" in headers
    assert headers - set(re.findall(r"`([\w-]+)`", MANUAL.lower())) == set()
