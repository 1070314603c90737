"""`kvpush status`: reads the resource and its plan."""

import asyncio
import contextlib
import json

from rich.console import Console

from kvpush_cli.exits import fail
from kvpush_cli.status_view import draw, draw_list, summarise
from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, connect
from kvpush_common.plan import config_map_name, read_plan


def show_status(name: str | None, namespace: str | None, watch: bool, as_json: bool) -> None:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_show(name, namespace, watch, as_json) if name else _list(namespace, as_json))
    except (FileNotFoundError, *TRANSIENT_ERRORS) as error:
        fail(str(error) or "the API server did not answer")


async def _list(namespace: str | None, as_json: bool) -> None:
    async with connect() as kube:
        namespace = namespace or kube.namespace
        resources, _ = await kube.list(kinds.INFERENCE, namespace)
        plans = [
            await kube.get(kinds.CONFIG_MAP, namespace, config_map_name(each["metadata"]["name"]))
            for each in resources
            if as_json
        ]
    if as_json:
        print(json.dumps(list(map(summarise, resources, map(read_plan, plans))), indent=2))
    elif resources:
        Console(highlight=False).print(draw_list([summarise(each, None) for each in resources]))
    else:
        print(f"There is no DisaggregatedInference in namespace {namespace!r}.")


async def _show(name: str, namespace: str | None, watch: bool, as_json: bool) -> None:
    console, shown = Console(highlight=False), None
    names = {kinds.INFERENCE: name, kinds.CONFIG_MAP: config_map_name(name)}
    async with connect() as kube:
        namespace = namespace or kube.namespace
        live = {kind: await kube.get(kind, namespace, names[kind]) for kind in names}

        def show() -> None:
            nonlocal shown
            if (resource := live[kinds.INFERENCE]) is None:
                raise FileNotFoundError(f"there is no DisaggregatedInference {name!r} in namespace {namespace!r}")
            summary = summarise(resource, read_plan(live[kinds.CONFIG_MAP]))
            if summary == shown:
                return
            shown = summary
            if as_json:
                print(json.dumps(summary, indent=None if watch else 2), flush=True)
            else:
                if watch:
                    console.clear()
                console.print(draw(summary, console.width))

        async def follow(kind: kinds.Kind) -> None:
            def on_change(objects: dict[str, Manifest]) -> None:
                live[kind] = objects.get(names[kind])
                show()

            await kube.follow(kind, namespace, on_change, fieldSelector=f"metadata.name={names[kind]}")

        show()
        if watch:
            await asyncio.gather(*map(follow, names))
