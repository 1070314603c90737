"""Makes two streams comparable, whatever their ids, and however their tokens happened to be grouped into events."""

import json

import pytest

IDS = ("id", "item_id", "call_id", "created", "created_at")
TEXTS = ("text", "content", "reasoning", "arguments", "delta", "thinking", "partial_json")
LISTS = ("token_ids", "tokens", "token_logprobs", "top_logprobs", "text_offset", "content", "logprobs")


def events_of(stream):
    """Also checks that the client sees nothing but events and keep-alives, and that numbered events have no gap."""
    events = []
    for block in stream.decode().removesuffix("\n\n").split("\n\n"):
        *name, data = block.split("\n")
        assert block == ": keep-alive" or (data.startswith("data: ") and len(name) <= 1), block
        if data.startswith("data: "):
            events.append({"done": True} if data == "data: [DONE]" else json.loads(data.removeprefix("data: ")))
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    return events


def folded(stream):
    """Joins the deltas, and numbers the ids in order, so that an id which changes halfway still shows."""
    joined = []
    for event in _with_numbered_ids(events_of(stream), {}):
        if joined and _kind(event) and _kind(event) == _kind(joined[-1]):
            _join(joined[-1], event)
        else:
            joined.append(event)
    return _approximate(joined)


def _with_numbered_ids(value, numbers):
    if isinstance(value, list):
        return [_with_numbered_ids(item, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: numbers.setdefault(item, len(numbers)) if name in IDS else _with_numbered_ids(item, numbers)
        for name, item in value.items()
        if name not in ("completed_at", "signature") and item is not None
    }


def _kind(event):
    """Deltas of one kind can be joined. Other events have none."""
    if event.get("choices"):
        return event["id"], event["created"]
    if event.get("type", "").endswith("delta") and event["type"] != "message_delta":
        inner = event["delta"].get("type") if isinstance(event["delta"], dict) else None
        return event["type"], event.get("item_id"), event.get("index"), inner
    return None


def _join(whole, more):
    for name, value in more.items():
        if name not in whole:
            whole[name] = value
        elif name in ("choices", "tool_calls"):
            for item in value:
                same = [each for each in whole[name] if each["index"] == item["index"]]
                _join(same[0], item) if same else whole[name].append(item)
        elif isinstance(value, dict):
            _join(whole[name], value)
        elif name in (TEXTS if isinstance(value, str) else LISTS):
            whole[name] += value
        else:
            assert name.endswith("_tokens") or whole[name] == value, name
            whole[name] = value


def _approximate(value):
    """Logprobs differ a little with the shape of the batch."""
    if isinstance(value, dict):
        return {name: _approximate(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_approximate(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value
