"""Shows what `kvpush size` found. The text is comments above the resource, so the whole output can be applied."""

import textwrap
from dataclasses import dataclass

import yaml

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.rate_search import GOOD_SHARE
from kvpush_capacity.sizing.kinds import Kind
from kvpush_capacity.sizing.measured import Figure
from kvpush_capacity.sizing.prediction import Layout, Prediction
from kvpush_capacity.sizing.search import HEADROOM
from kvpush_capacity.traces.load import Load
from kvpush_cli.render import PlainDumper
from kvpush_common.kinds import Manifest
from kvpush_common.text import plain_text

WIDTH = 110


@dataclass(frozen=True)
class Advice:
    load: Load
    rate: float
    objectives: Objectives
    found: list[Prediction]  # the best first
    resource: Manifest
    has_shape: bool  # so what was not measured was estimated, and not left out

    @property
    def verdict(self) -> str:
        best = self.found[0].layout
        rival = next((it.layout for it in self.found if bool(it.layout.prefills) != bool(best.prefills)), None)
        verdict = f"{'Split' if best.prefills else 'Do not split'}: {best}, which is {_gpus(best)}."
        return verdict + (f" {'Unsplit' if best.prefills else 'Split'}, it takes {_gpus(rival)}." if rival else "")


def as_json(advice: Advice) -> dict[str, object]:
    def role(kind: Kind, count: int) -> dict[str, object]:
        measured = [each.name.lower() for each in Figure if each in kind.measured]
        others = [each.name.lower() for each in Figure if each not in kind.measured]
        sources = {"measured": measured, "estimated" if advice.has_shape else "unknown": others}
        return {"replicas": count, "tensor": kind.tensor, "cacheTokens": kind.hardware.cache_tokens, **sources}

    def layout(it: Prediction) -> dict[str, object]:
        return {
            "prefill": role(it.layout.prefill, it.layout.prefills),
            "decode": role(it.layout.decode, it.layout.decodes),
            "gpus": it.layout.gpus,
            "goodRate": round(it.rate, 3),
            "limit": it.limit.name.lower(),
            "simulatedEngines": it.simulated.engines,
        }

    return {
        "verdict": advice.verdict,
        "load": str(advice.load),
        "rate": advice.rate,
        "objectives": advice.resource["spec"]["objectives"],
        "layouts": list(map(layout, advice.found)),
        "resource": advice.resource,
    }


def as_yaml(advice: Advice) -> str:
    rows = [("Layout", "GPUs", "Requests/s", "Above that rate")]
    rows += [
        (str(it.layout), str(it.layout.gpus), f"{it.rate:,.1f}" if it.rate > 9 else f"{it.rate:.2f}", it.limit)
        for it in advice.found
    ]
    width, best = max(len(row[0]) for row in rows), advice.found[0]
    asked = (
        f"The load is {plain_text(str(advice.load))} Each layout is the smallest of its kind that serves"
        f" {advice.rate:,.4g} requests a second and {HEADROOM - 1:.0%} more, with {GOOD_SHARE:.0%} of them getting"
        f" {advice.objectives}."
    )
    scaled = f" Those of the first are multiplied from {best.simulated}." * (best.simulated != best.layout)
    roles = (
        {"prefill": best.layout.prefill, "decode": best.layout.decode}
        if best.layout.prefills
        else {"an engine": best.layout.decode}
    )
    lines = [
        *textwrap.wrap(advice.verdict, WIDTH),
        "",
        *textwrap.wrap(asked, WIDTH),
        "",
        *(f"  {name:{width}}  {gpus:>5}  {rate:>10}  {limit}" for name, gpus, rate, limit in rows),
        "",
        *textwrap.wrap(f"The rates are simulated.{scaled} Check it with `kvpush bench` once it runs.", WIDTH),
        *(
            line
            for name, kind in roles.items()
            for line in textwrap.wrap(_sources(name, kind, advice.has_shape), WIDTH)
        ),
    ]
    comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return comments + yaml.dump(advice.resource, Dumper=PlainDumper, sort_keys=False, width=120).rstrip()


def _sources(name: str, kind: Kind, has_shape: bool) -> str:
    if not kind.measured:
        corrected = ", and corrected by what was measured at the present tensor size" * kind.is_rescaled
        return f"For {name}, every figure is estimated from the model's shape and the GPU's data sheet{corrected}."
    measured, others = ([each for each in Figure if (each in kind.measured) is it] for it in (True, False))
    rest = f" {'Estimated' if has_shape else 'Unknown, and counted as nothing'}: {', '.join(others)}." * bool(others)
    return f"For {name}, measured on your engines: {', '.join(measured)}.{rest}"


def _gpus(layout: Layout) -> str:
    return f"{layout.gpus} GPU" + "s" * (layout.gpus > 1)
