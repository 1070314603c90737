"""What only some engines hold, or must never pair with: media by its id, an adapter loaded on first use, a window."""

import json
import shutil
from urllib.error import HTTPError

import pytest

from kvpush_connector.contract import Connector, Role
from kvpush_lab import client, paths
from kvpush_lab.engines import Model
from kvpush_lab.processes import free_port, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.logprobs import ask, tiny_prompt
from tests.support.stacks import stack_for

pytestmark = pytest.mark.qualify
PIXELS = "data:image/x-portable-pixmap;base64,UDYgMiAyIDI1NQphYmNkZWZnaGlqa2w="


@pytest.fixture
def stack(request):
    with stack_for(request) as stack:
        yield stack


def start_1p2d(stack, model, flags=()):
    for role in (Role.PREFILL, Role.DECODE, Role.DECODE):
        stack.start_engine(role, model, flags=flags)
    stack.wait_for_engines()
    (keys := stack.folder / "keys").mkdir()
    for tenant in "ab":
        (keys / tenant).write_text(tenant)
    return [stack.start_router(f"--tenant-keys={keys}").url for _ in range(2)]


def call(url, tenant, body=None):
    with client.request(url, body, headers={"X-Api-Key": tenant}) as response:
        return json.load(response)


def test_an_image_is_found_by_its_id_from_any_conversation_of_its_tenant_and_of_no_other(stack):
    urls = start_1p2d(stack, Model.IMAGES)

    def look(number, tenant, image_url):
        parts = [{"type": "text", "text": "a " * number}, {"type": "image_url", "uuid": "u1", "image_url": image_url}]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4, "temperature": 0, "logprobs": True}
        return call(f"{urls[number % 2]}/v1/chat/completions", tenant, body)["choices"][0]["message"]

    sent = look(1, "a", {"url": PIXELS})
    again, *_ = [look(number, "a", None) for number in range(1, 13)]
    assert again == sent
    with pytest.raises(HTTPError, match="400"):
        look(1, "b", None)


def test_an_adapter_that_one_engine_has_loaded_is_always_listed(stack, tmp_path):
    shutil.copytree(paths.TINY_MODELS / "adapter", tmp_path / "found")
    config = tmp_path / "found" / "adapter_config.json"
    about = {"peft_type": "LORA", "base_model_name_or_path": Model.DENSE.source}
    config.write_text(json.dumps(json.loads(config.read_text()) | about))
    stack.engine_variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_LORA_RESOLVER_CACHE_DIR": str(tmp_path)}
    urls = start_1p2d(stack, Model.LORA)
    call(f"{urls[0]}/v1/completions", "a", {"model": "found", "prompt": tiny_prompt(8), "max_tokens": 1})
    for url in urls * 10:
        assert "found" in [model["id"] for model in call(f"{url}/v1/models", "a")["data"]]


def test_a_stock_connector_with_a_sliding_window_serves_unsplit(stack):
    members = [f"--{role}={stack.start_engine(role, Model.WINDOW, Connector.NIXL_PUSH).url}" for role in Role]
    stack.wait_for_engines()
    port = free_port()
    router = stack.start("router", port, [KVPUSH, "router", "--port", port, *members])
    wait_until(lambda: client.try_json(f"{router.url}/health") == {"prefill": 1, "decode": 1}, "the router")
    assert ask(router.url, tiny_prompt(400)).served == "fallback; reason=no_pair"
    assert "wrong tokens" in router.log.read_text()
