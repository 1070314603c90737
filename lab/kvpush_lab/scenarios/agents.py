"""Writes an agent's turns in each of the four APIs, with the traits that real agents' clients have."""

import secrets

from kvpush_lab.engines import Model
from kvpush_lab.scenarios.apis import Api, Json

INSTRUCTIONS = "Work in small steps, and say what you find. " * 60  # which all sessions share
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
LOOK = {"name": "look", "description": "Reads a file."}


def agent_turn(api: Api, session: str, turn: int, max_tokens: int = 8) -> Json:
    """Returns the body of a session's request after that many tool calls. It is streamed."""
    task = f"Task {session}: " + "find out why the lighthouse stays dark. " * 30
    calls = [(f"call_{n}", f'{{"path": "{n}.txt"}}', f"File {n} has nothing about it.") for n in range(turn)]
    body = api.body("", max_tokens, is_streamed=True)
    return body | WRITERS[api](task, calls)


def _as_text(task: str, calls: list[tuple[str, str, str]]) -> Json:
    return {"prompt": task + INSTRUCTIONS + "".join(f"\nlook({arguments})\n{result}" for _, arguments, result in calls)}


def _as_chat(task: str, calls: list[tuple[str, str, str]]) -> Json:
    messages: list[Json] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task}]
    for call_id, arguments, result in calls:
        call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    tools = [{"type": "function", "function": LOOK | {"parameters": SCHEMA}}]
    return {"messages": messages, "tools": tools, "tool_choice": "none"}


def _as_responses(task: str, calls: list[tuple[str, str, str]]) -> Json:
    """As Codex: its tools are in a namespace, a first message describes the machine, and calls have no role."""
    items: list[Json] = [{"role": "user", "content": "The shell is bash."}, {"role": "user", "content": task}]
    for call_id, arguments, result in calls:
        items.append({"type": "function_call", "call_id": call_id, "name": "look", "arguments": arguments})
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    function = {"type": "function", **LOOK, "parameters": SCHEMA}
    tools = [{"type": "namespace", "name": "files", "description": "The project.", "tools": [function]}]
    return {"instructions": INSTRUCTIONS, "input": items, "tools": tools, "tool_choice": "none", "store": False}


def _as_messages(task: str, calls: list[tuple[str, str, str]]) -> Json:
    """As Claude Code: a billing line changes with each request, and only the newest block is marked for the cache."""
    mark = {"cache_control": {"type": "ephemeral"}}
    first = task if calls else [{"type": "text", "text": task, **mark}]
    messages: list[Json] = [{"role": "user", "content": first}]
    for number, (call_id, arguments, result) in enumerate(calls, 1):
        use = {"type": "tool_use", "id": call_id, "name": "look", "input": {"path": arguments}}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        messages.append({"role": "assistant", "content": [use]})
        messages.append({"role": "user", "content": [answer | mark if number == len(calls) else answer]})
    system = [f"x-anthropic-billing-header: cch={secrets.token_hex(3)};", INSTRUCTIONS]
    return {
        "model": Model.PACED.served_name,
        "system": [{"type": "text", "text": text} for text in system],
        "messages": messages,
        "tools": [LOOK | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "none"},
    }


WRITERS = {Api.COMPLETIONS: _as_text, Api.CHAT: _as_chat, Api.RESPONSES: _as_responses, Api.MESSAGES: _as_messages}
