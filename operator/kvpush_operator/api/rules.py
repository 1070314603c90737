"""Rules that a schema cannot express. Each stands in CEL, for the API server, beside its Python form.

The API server refuses a CRD whose rules could cost too much on the largest input, which rules out long patterns.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from kvpush_operator.api import reserved
from kvpush_operator.api.autoscaling import autoscaling_rules
from kvpush_operator.api.layout_rules import layout_rules
from kvpush_operator.api.rule import Rule
from kvpush_operator.api.spec import Spec

ENGINE_CONTAINER = "vllm"
INSTALLER_CONTAINER = "kvpush-connector"
ROUTER_CONTAINER = "router"
OWN_VOLUME_PREFIX = "kvpush-"
OWN_FOLDER = "/kvpush"
COMMAND_WORDS = ["vllm", "serve", "python", "python3"]
EACH = "*"  # in a path, every item of a list

# The resource names a Service, whose name must be one DNS label that starts with a letter.
NAME_PATTERN = r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
NAME_MESSAGE = "the name must start with a letter and hold at most 63 lower-case letters, digits and dashes"


def _spec_rules() -> Iterator[Rule]:
    def can_pair(spec: Any) -> bool:
        fewer, more = sorted(spec[role]["parallelism"]["tensor"] for role in ("prefill", "decode"))
        return bool(more % fewer == 0)

    yield Rule(
        "",
        "prefill's and decode's parallelism.tensor cannot be paired: one must be a multiple of the other",
        "self.prefill.parallelism.tensor % self.decode.parallelism.tensor == 0"
        " || self.decode.parallelism.tensor % self.prefill.parallelism.tensor == 0",
        can_pair,
        ".decode.parallelism.tensor",
    )
    yield _not_both("placement", "zone", "zoneID")
    yield Rule(
        "rollout",
        "maxSurge and maxUnavailable cannot both be 0: no rollout could move",
        "!(string(self.maxSurge) in ['0', '0%'] && string(self.maxUnavailable) in ['0', '0%'])",
        lambda rollout: not {rollout["maxSurge"], rollout["maxUnavailable"]} <= {0, "0%"},
    )
    yield Rule(
        "router.service",
        "loadBalancerClass needs type LoadBalancer",
        "!has(self.loadBalancerClass) || self.type == 'LoadBalancer'",
        lambda service: "loadBalancerClass" not in service or service["type"] == "LoadBalancer",
    )
    yield Rule(
        "router",
        "tenants need tenantKeysSecretRef, which says whose each request is",
        "has(self.tenantKeysSecretRef) || !has(self.tenants) || size(self.tenants) == 0",
        lambda router: "tenantKeysSecretRef" in router or not router["tenants"],
    )
    yield Rule(
        "router.tenants",
        "a tenant is listed twice",
        "self.all(a, self.exists_one(b, b.name == a.name))",
        lambda tenants: len({each["name"] for each in tenants}) == len(tenants),
    )
    yield Rule(
        "model.adapters",
        "an adapter's name is listed twice",
        "self.all(a, self.exists_one(b, b.name == a.name))",
        lambda adapters: len({each["name"] for each in adapters}) == len(adapters),
    )
    yield Rule(
        "",
        "adapters need --enable-lora in engine.args. Adding it restarts the engines, and no later adapter does",
        "!has(self.model.adapters) || size(self.model.adapters) == 0"
        " || (has(self.engine.args) && self.engine.args.exists(a, a == '--enable-lora' || a == '--enable_lora'))",
        lambda spec: (
            not spec["model"]["adapters"] or bool({"--enable-lora", "--enable_lora"} & {*spec["engine"]["args"]})
        ),
        ".model.adapters",
    )
    extra = "kvTransfer.extraConfig"
    yield Rule(f"{extra}.backends", "kvpush sets this: use kvTransfer.backend", "false", lambda _: False)
    yield Rule(f"{extra}.bidirectional_kv_xfer", "bidirectional transfer is not supported", "!self", lambda on: not on)


def _both_roles_rules() -> Iterator[Rule]:
    """Builds the rules for flags that one role may not have alone. They use `startsWith`, as a regex costs too much."""
    # A release accepted such flags. A resource that has them can still be scaled or suspended, if its args stay.
    same_args = (
        f"(has(self.{part}.args) ? self.{part}.args == oldSelf.value().{part}.?args.orValue([])"
        f" : !has(oldSelf.value().{part}.args))"
        for part in ("engine", "prefill", "decode")
    )
    is_unchanged = f"(oldSelf.hasValue() && {' && '.join(same_args)})"

    def sets_cel(part: str, starts: Sequence[str]) -> str:
        tests = " || ".join(f"name.startsWith('{start}')" for start in starts)
        return f"(has(self.{part}.args) && self.{part}.args.exists(a, [a.replace('_', '-')].exists(name, {tests})))"

    def sets(part: Any, starts: Sequence[str]) -> bool:
        return any(item.replace("_", "-").startswith(tuple(starts)) for item in part["args"])

    for flags, starts in reserved.BOTH_ROLES_FLAG_STARTS.items():
        yield Rule(
            "",
            f"prefill and decode must agree on {flags}: move it to engine.args",
            f"{is_unchanged} || {sets_cel('prefill', starts)} == {sets_cel('decode', starts)}",
            partial(lambda starts, spec: sets(spec["prefill"], starts) == sets(spec["decode"], starts), starts),
            ".engine.args",
            spares_stored=True,
        )

    drafts, without_kv = reserved.DRAFT_FLAG_STARTS, reserved.DRAFTS_WITHOUT_KV

    def has_drafter_cel(role: str) -> str:
        tests = " || ".join(f"a.contains('{method}')" for method in without_kv)
        return f"({sets_cel(role, drafts)} && !self.{role}.args.exists(a, {tests}))"

    def has_drafter(role: Any) -> bool:
        return sets(role, drafts) and not any(method in item for item in role["args"] for method in without_kv)

    yield Rule(
        "",
        "prefill and decode must run the same draft model, as with EAGLE and MTP: move --speculative-config to"
        " engine.args. Only n-gram and suffix speculation may be in one role alone",
        f"{is_unchanged} || {sets_cel('engine', drafts)}"
        f" || {has_drafter_cel('prefill')} == {has_drafter_cel('decode')}",
        lambda spec: sets(spec["engine"], drafts) or has_drafter(spec["prefill"]) == has_drafter(spec["decode"]),
        ".engine.args",
        spares_stored=True,
    )


def _not_both(path: str, one: str, other: str) -> Rule:
    cel = f"!(has(self.{one}) && has(self.{other}))"
    return Rule(path, f"set {one} or {other}, not both", cel, lambda part: not (one in part and other in part))


def _engine_rules(part: str) -> Iterator[Rule]:
    is_role = part != "engine"
    unsplit = "^ *-[^= ]* |^--$"
    yield Rule(
        f"{part}.args.*",
        "each item is one flag or one value: write --flag=value, or --flag and the value as two items",
        f"!self.matches('{unsplit}')",
        lambda item: not re.search(unsplit, item),
    )
    # A role's args may go on with the values of engine.args' last flag.
    is_command = f"self[0] in {COMMAND_WORDS}" if is_role else "!self[0].startsWith('-')"
    yield Rule(
        f"{part}.args",
        "give only flags: kvpush supplies `vllm serve`, and the model comes from model.uri",
        f"size(self) == 0 || !({is_command})",
        lambda args: not args or (args[0] not in COMMAND_WORDS if is_role else args[0].startswith("-")),
        spares_stored=True,
    )
    for message, flags in reserved.OWNED_FLAGS.items():
        yield _none_of_the_flags(f"{part}.args.*", flags, message)
    pod = f"{part}.podTemplate.spec"
    yield _not_both(f"{part}.env.*", "value", "valueFrom")
    rust = reserved.RUST_FRONTEND_VARIABLE
    yield Rule(
        f"{part}.env.*",
        f"vLLM's Rust front end cannot load the routes that kvpush adds to an engine: remove {rust}",
        f"self.name != '{rust}' || (has(self.value) && self.value == '0')",
        lambda variable: variable["name"] != rust or variable.get("value") == "0",
        ".name",
        spares_stored=True,
    )
    for message, names in (reserved.OWNED_VARIABLES | (reserved.SHARED_VARIABLES if is_role else {})).items():
        yield _none_of(f"{part}.env.*.name", names.split(), message)
        yield _none_of(f"{pod}.containers.*.env.*.name", names.split(), message)
    yield from _keeps_its_program(f"{pod}.containers.*", ENGINE_CONTAINER)
    yield from _keeps_its_program(f"{pod}.initContainers.*", INSTALLER_CONTAINER)
    yield Rule(
        f"{pod}.volumes.*.name",
        f"volumes named {OWN_VOLUME_PREFIX}* are kvpush's own",
        f"!self.startsWith('{OWN_VOLUME_PREFIX}')",
        lambda name: not name.startswith(OWN_VOLUME_PREFIX),
    )
    yield Rule(
        f"{pod}.containers.*.volumeMounts.*.mountPath",
        f"{OWN_FOLDER} holds the weights and the connector, and a template cannot mount over them",
        f"self != '{OWN_FOLDER}' && !self.startsWith('{OWN_FOLDER}/')",
        lambda path: not f"{path}/".startswith(f"{OWN_FOLDER}/"),
    )


def _none_of(path: str, names: list[str], message: str) -> Rule:
    return Rule(path, message, f"!(self in {json.dumps(names)})", lambda name: name not in names)


def _none_of_the_flags(path: str, flags: str, message: str) -> Rule:
    return Rule(path, message, f"!({_is_one_of_cel('self', flags)})", lambda item: not _is_one_of(item, flags))


def _is_one_of(item: str, flags: str) -> bool:
    name = found[0].replace("_", "-") if (found := re.search(reserved.FLAG_NAME, item)) else ""
    return name not in ("", *reserved.NOT_ABBREVIATIONS) and f" {name}" in f" {flags}"


def _is_one_of_cel(item: str, flags: str) -> str:
    """Builds CEL that is true if an argument is one of the flags. It looks the name up, after a space, in one list."""
    name = f"{item}.find('{reserved.FLAG_NAME}').replace('_', '-')"
    allowed = " || ".join(f"name == '{flag}'" for flag in ("", *reserved.NOT_ABBREVIATIONS))
    return f"![{name}].all(name, {allowed} || ' {flags}'.indexOf(' ' + name) < 0)"


def shared_flags_in(args: Sequence[str]) -> list[str]:
    """Returns the flags among a role's args that its peers must share.

    The pairing key is made from these, and must not change. So a flag such as `-O3` counts as a value here.
    """
    return flags_in(args, " ".join(reserved.SHARED_FLAGS.values()), reserved.FLAG_NAME)


def flags_in(args: Sequence[str], flags: str, any_flag: str = f"{reserved.FLAG_NAME}|^-[A-Z]") -> list[str]:
    """Returns those of the flags that are among the args, each with the values that follow it."""
    found, is_wanted = [], False
    for item in args:
        if re.search(any_flag, item):
            is_wanted = _is_one_of(item, flags)
        found += [item] * is_wanted
    return found


def _shared_flag_rules() -> Iterator[Rule]:
    """A role may have a shared flag if the other role has the same `--flag=value` items, or all the same args."""

    def holds(flags: str, role: str, other: str, spec: Any) -> bool:
        ours, theirs = spec[role]["args"], spec[other]["args"]
        shared = [[item for item in args if _is_one_of(item, flags)] for args in (ours, theirs)]
        return ours == theirs or not shared[0] or (shared[0] == shared[1] and all("=" in item for item in shared[0]))

    for message, flags in reserved.SHARED_FLAGS.items():
        for role, other in (("prefill", "decode"), ("decode", "prefill")):
            ours, theirs = (f"self.{each}.args.filter(a, {_is_one_of_cel('a', flags)})" for each in (role, other))
            same_items = f"s.all(a, a.contains('=')) && s == {theirs}"
            is_same = f"has(self.{other}.args) && (self.{role}.args == self.{other}.args || ({same_items}))"
            cel = f"!has(self.{role}.args) || [{ours}].all(s, size(s) == 0 || ({is_same}))"
            yield Rule("", message, cel, partial(holds, flags, role, other), f".{role}.args")


def _keeps_its_program(path: str, own: str) -> Iterator[Rule]:
    def rule(field: str) -> Rule:
        return Rule(
            path,
            f"a template cannot change {own}'s {field}",
            f"self.name != '{own}' || !has(self.{field})",
            lambda container: container["name"] != own or field not in container,
            f".{field}",
        )

    return map(rule, ("image", "command", "args"))


RULES = (
    *_spec_rules(),
    *layout_rules(),
    *autoscaling_rules(),
    *_both_roles_rules(),
    *_shared_flag_rules(),
    *(rule for part in ("engine", "prefill", "decode") for rule in _engine_rules(part)),
    *_keeps_its_program("router.podTemplate.spec.containers.*", ROUTER_CONTAINER),
)


def violations(spec: Spec, is_stored: bool = False) -> Iterator[tuple[str, str]]:
    """Returns the path and message of each rule that the spec breaks."""
    document = spec.model_dump(mode="json", exclude_none=True)
    for rule in RULES:
        for path, value in _find(document, "spec", rule.steps):
            if not rule.holds(value) and not (is_stored and rule.spares_stored):
                yield path + rule.field, rule.message


def _find(value: Any, path: str, steps: list[str]) -> Iterator[tuple[str, Any]]:
    if not steps:
        yield path, value
    elif steps[0] == EACH:
        for index, item in enumerate(value):
            yield from _find(item, f"{path}[{index}]", steps[1:])
    elif steps[0] in value:
        yield from _find(value[steps[0]], f"{path}.{steps[0]}", steps[1:])
