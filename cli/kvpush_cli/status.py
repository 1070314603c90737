"""`kvpush status`: reads the resource and its plan."""

import asyncio
import contextlib
import json

from rich.console import Console

from kvpush_cli.exits import CommandError, NoSuchResource, explain, fail
from kvpush_cli.status_age import OperatorLeases
from kvpush_cli.status_view import draw, draw_list, summarise
from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, connect
from kvpush_common.plan import config_map_name, read_plan

LOOK_SECONDS = 10  # between two looks at the operator's Lease, with --watch


def show_status(name: str | None, namespace: str | None, everywhere: bool, watch: bool, as_json: bool) -> None:
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_show(name, namespace, watch, as_json) if name else _list(namespace, everywhere, as_json))
    except (CommandError, *TRANSIENT_ERRORS) as error:
        fail(explain(error))


async def _list(namespace: str | None, everywhere: bool, as_json: bool) -> None:
    async with connect() as kube:
        namespace, leases, summaries = None if everywhere else namespace or kube.namespace, OperatorLeases(kube), []
        for each in (await kube.list(kinds.INFERENCE, namespace))[0]:
            at = each["metadata"]["namespace"], config_map_name(each["metadata"]["name"])
            plan = read_plan(await kube.get(kinds.CONFIG_MAP, *at)) if as_json else None
            summaries.append(summarise(each, plan, await leases.staleness(each)))
    if as_json:
        print(json.dumps(summaries, indent=2))
    elif summaries:
        console = Console(highlight=False)
        console.width = console.width if console.is_terminal else 250  # so that `grep` sees whole names
        console.print(draw_list(summaries, everywhere))
    else:
        print(f"There is no DisaggregatedInference in {f'namespace {namespace!r}' if namespace else 'any namespace'}.")


async def _show(name: str, namespace: str | None, watch: bool, as_json: bool) -> None:
    console, shown = Console(highlight=False), None
    stale: dict[str, object] | None = None
    names = {kinds.INFERENCE: name, kinds.CONFIG_MAP: config_map_name(name)}
    async with connect() as kube:
        namespace = namespace or kube.namespace
        live = {kind: await kube.get(kind, namespace, names[kind]) for kind in names}

        def show() -> None:
            nonlocal shown
            if (resource := live[kinds.INFERENCE]) is None:
                raise NoSuchResource(name, namespace)
            summary = summarise(resource, read_plan(live[kinds.CONFIG_MAP]), stale)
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

        async def look_for_operator() -> None:
            nonlocal stale
            stale = await OperatorLeases(kube).staleness(live[kinds.INFERENCE] or {})
            show()

        async def keep_looking() -> None:
            while True:
                await asyncio.sleep(LOOK_SECONDS)
                with contextlib.suppress(*TRANSIENT_ERRORS):
                    await look_for_operator()

        await look_for_operator()
        if watch:
            await asyncio.gather(*map(follow, names), keep_looking())
