"""Prints, as JSON, the names that users can depend on in whichever kvpush it imports. Run it in that tree's root.

It runs under every release, so it may use only what they all have.
"""

import ast
import asyncio
import json
import re
from pathlib import Path

import aiohttp
import typer
import yaml
from prometheus_client.metrics import MetricWrapperBase

from kvpush_cli.main import app
from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation
from kvpush_router.main import Router
from kvpush_router.settings import Settings

# A bound may be widened, so it is not a name. Each is recorded with the sign that makes wider mean larger.
BOUNDS = {"maximum": 1, "maxLength": 1, "maxItems": 1, "minimum": -1, "minLength": -1, "minItems": -1}
bounds = {}


def default_facts(default, path, within=""):
    """An object's default is listed field by field, because it gains one with each new field that has a default."""
    value = "an object" if isinstance(default, dict) else json.dumps(default, sort_keys=True)
    yield f"{path} defaults{within} to {value}"
    for name, inner in default.items() if isinstance(default, dict) else ():
        yield from default_facts(inner, path, f"{within} in {name}")


def schema_facts(schema, path=""):
    if schema.get("type"):
        yield f"{path}: {schema['type']}"
    if "default" in schema:
        yield from default_facts(schema["default"], path)
    if "pattern" in schema:  # it may gain whole alternatives, as in ^old$|^new$, since that only admits more
        yield from (f"{path} matches {each}" for each in re.split(r"(?<=\$)\|(?=\^)", schema["pattern"]))
    for bound in schema.keys() & BOUNDS:
        bounds[f"{path} {bound}"] = schema[bound] * BOUNDS[bound]
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            yield f"{path}.{name} is optional"
        yield from schema_facts(inner, f"{path}.{name}")
    if "items" in schema:
        yield from schema_facts(schema["items"], f"{path}[]")


def resource_fields():
    crd = yaml.safe_load(Path("crds/disaggregatedinferences.kvpush.io.yaml").read_text())["spec"]
    yield from (f"named {name}" for name in (crd["names"]["kind"], crd["names"]["plural"], *crd["names"]["shortNames"]))
    for version in crd["versions"]:
        yield from schema_facts(version["schema"]["openAPIV3Schema"], version["name"])


def chart_values():
    return schema_facts(json.loads(Path("charts/kvpush/values.schema.json").read_text()))


def commands_and_flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield name
        for parameter in command.params:
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} {spelling}"
                if isinstance(parameter.default, int | float | str):
                    yield f"{name} {spelling} defaults to {parameter.default}"
            if parameter.envvar:
                yield f"{name} reads ${parameter.envvar}"


async def router_routes_and_metrics():
    async with aiohttp.ClientSession() as session:
        router = Router(Settings(), session)
        routes = [f"{route.method} {route.resource.canonical}" for route in router.application().router.routes()]
        families = list(router.metrics.registry.collect())
    reasons = [f"reason={s.labels['reason']}" for family in families for s in family.samples if "reason" in s.labels]
    return (
        routes,
        reasons,
        [f"{family.type} {family.name}" for family in families] + list(labels_in(router.metrics.registry)),
    )


def labels_in(registry):
    """A family with no samples yet shows its labels nowhere else."""
    families = (each for each in registry._collector_to_names if isinstance(each, MetricWrapperBase))
    return (f"{family._name} has the label {label}" for family in families for label in family._labelnames)


def strings_in(*folders):
    """The string constants in the code, other than type annotations."""
    files = (file for folder in folders for file in Path(folder).rglob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(re.sub(r'-> "\w+"', "", file.read_text()))))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def matching(pattern, strings):
    return [text for text in strings if re.fullmatch(pattern, text)]


def what_pods_name():
    inference = read_inference(yaml.safe_load(Path("examples/smallest.yaml").read_text()))
    for child in build_children(inference, Installation("kvpush:test")):
        yield f"{child['kind']} {child['metadata']['name']}"
        pod = child.get("spec", {}).get("template", {}).get("spec", {})
        for container in (*pod.get("initContainers", ()), *pod.get("containers", ())):
            yield f"{container['name']} runs {container['command']}"
            yield from (f"{container['name']} is given ${variable['name']}" for variable in container.get("env", ()))
    # The connector's module path and the middleware.
    yield from matching(r"kvpush_connector(\.\w+)+", strings_in("connector"))


if __name__ == "__main__":
    routes, reasons, router_metrics = asyncio.run(router_routes_and_metrics())
    surface = {
        "resource fields": resource_fields(),
        "chart values": chart_values(),
        "commands and flags": commands_and_flags(),
        "routes": routes,
        "headers": matching(r"X-[\w-]+|Retry-After|trace(parent|state)|anthropic-[a-z]+", strings_in("router")),
        "reasons": [*reasons, *matching(r"([A-Z]+[a-z]+)+([A-Z]+s?)?", strings_in("operator"))],
        "metrics": [*router_metrics, *matching(r"kvpush_[a-z_]+", strings_in("operator", "connector", "common"))],
        "what pods name": what_pods_name(),
    }
    print(json.dumps({part: sorted(set(facts)) for part, facts in surface.items()} | {"bounds": bounds}))
