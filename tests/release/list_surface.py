"""Prints, as JSON, the names that users can depend on in whichever kvpush it imports. Run it in that tree's root.

It runs under every release, so it may use only what they all have.
"""

import ast
import asyncio
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import aiohttp
import msgspec
import pydantic
import typer
import yaml
from prometheus_client.metrics import MetricWrapperBase

import kvpush_operator.api
from kvpush_cli.main import app
from kvpush_connector import contract
from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation
from kvpush_router.main import Router
from kvpush_router.settings import Settings

PUBLIC_MODULES = [
    *(f"kvpush_operator.api.{module.name}" for module in pkgutil.iter_modules(kvpush_operator.api.__path__)),
    "kvpush_operator.manifests.children",
    "kvpush_operator.manifests.installation",
    "kvpush_common.plan",
    "kvpush_connector.contract",
    "kvpush_router.main",
    "kvpush_router.settings",
]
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
        [f"{family.type} {family.name}" for family in families] + list(labels_in(vars(router.metrics))),
    )


def labels_in(variables):
    """A family with no samples yet shows its labels nowhere else."""
    families = (value for value in variables.values() if isinstance(value, MetricWrapperBase))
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


def signature_facts(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    for place, parameter in enumerate(parameters):
        yield f"{name} takes {parameter.name}" + ("" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}")
    # If this holds later too, no required parameter has been added.
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name} requires only {required}"


def class_facts(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
    elif issubclass(cls, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
    elif issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls):
        yield from signature_facts(name, cls)
    for member, value in vars(cls).items():
        if not member.startswith("_") and isinstance(value, property):
            yield f"{name}.{member}"
        elif not member.startswith("_") and inspect.isfunction(getattr(value, "__func__", value)):
            yield from signature_facts(f"{name}.{member}", getattr(cls, member))


def python_names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for statement in ast.parse(inspect.getsource(module)).body:
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            if isinstance(statement, ast.ImportFrom):  # `import X as X` keeps a name that has moved
                targets = [alias for alias in statement.names if alias.asname == alias.name]
            for own in (getattr(target, "id", getattr(target, "name", "_")) for target in targets):
                if own.startswith("_"):
                    continue
                name, value = f"{module.__name__}.{own}", getattr(module, own)
                yield f"{name} = {value}" if module is contract and isinstance(value, str) else name
                if inspect.isclass(value):
                    yield from class_facts(name, value)
                elif inspect.isfunction(value):
                    yield from signature_facts(name, value)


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
        "python": python_names(),
    }
    print(json.dumps({part: sorted(set(facts)) for part, facts in surface.items()} | {"bounds": bounds}))
