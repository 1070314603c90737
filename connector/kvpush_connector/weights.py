"""Works out which weights an engine is about to load. Engines whose weights differ never pair, or share a stream.

vLLM's own check compares only shapes, so two checkpoints of one model would pass it and give wrong answers.

- A hub repository is known by its commit, which vLLM is then told to load.
- A folder is known by a hash of its files. Reading them also fills the page cache, from which vLLM loads them.
- A path in S3 is known by its objects' ETags.
"""

import argparse
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from kvpush_connector.contract import COMMIT_VARIABLE
from kvpush_connector.start_stage import WeightsProgress

WEIGHTS_VARIABLE = "KVPUSH_WEIGHTS"  # how the launcher tells vLLM's API server
READERS = 16
CONFIGS = ["config.json", "params.json"]
# The files that shape answers. Others, such as a log beside them, may change at any time.
LOADED = re.compile(
    r"(?!\.)(.*\.(safetensors|bin|pth?|gguf|model|tiktoken|jinja|py)"
    r"|.*(config|params|index|token|vocab|merges|template|tekken).*\.(json|txt))"
)
PICKLED = (".bin", ".pt", ".pth")  # vLLM ignores these where there are safetensors
WEIGHT_SUFFIXES = (".safetensors", ".gguf", *PICKLED)
PLAIN_FORMATS = (None, "auto", "hf", "safetensors", "runai_streamer")  # other loaders have files of their own, or none
HUB_TRIES, HUB_RETRY_SECONDS = 20, 15


class WeightsUnavailable(RuntimeError):
    pass


class Weights(msgspec.Struct, frozen=True):
    fingerprint: str = ""  # of the model and its adapters
    commit: str | None = None  # of the model's repository, if a later engine can be told to load the same
    stamps: dict[str, str] = {}  # by folder or S3 path: a quick sign of whether its files have been written to

    def changed_source(self) -> str | None:
        """Returns a source that has been written to since it was read. vLLM may have loaded some of each version."""
        return next((source for source, stamp in self.stamps.items() if _stamp(source) != stamp), None)


def own_weights() -> Weights:
    return msgspec.json.decode(os.environ.get(WEIGHTS_VARIABLE, "{}"), type=Weights)


def identify_weights(arguments: list[str]) -> tuple[Weights, list[str]]:
    """Takes the arguments of `vllm serve`. Also returns the flags that hold vLLM to those weights."""
    with _reading():
        return (Weights(), []) if _uses_modelscope() else _identify(_read_flags(arguments))


def hub_download(arguments: list[str]) -> tuple[str, str] | None:
    """Returns the repository and the commit that vLLM will ask the hub for. A known commit needs no call to the hub."""
    with _reading():
        flags = _read_flags(arguments)
        if _uses_modelscope() or not _is_on_hub(flags.model):
            return None
        return flags.model, os.environ.get(COMMIT_VARIABLE) or _name(flags.model, flags.revision, flags.hf_token)


def check_access(arguments: list[str]) -> list[str]:
    """Raises unless the model is there and may be read. It reads no weights. Returns the flag that pins its commit."""
    with _reading():
        flags = _read_flags(arguments)
        if _uses_modelscope():
            return []
        if _is_on_hub(flags.model):
            commit = _commit_on_hub(flags)
            return [f"--revision={commit}"] if os.environ.get(COMMIT_VARIABLE) else []
        if flags.model.startswith("s3://"):
            names = [name for name, _ in list_objects(flags.model)]
        else:
            names = [each.name for each in _model_files(Path(flags.model)) if os.access(each, os.R_OK)]
        if flags.load_format in PLAIN_FORMATS and not any(name.endswith(WEIGHT_SUFFIXES) for name in names):
            raise FileNotFoundError(f"{flags.model} has no file of weights that the engine may read")
        return []


def _commit_on_hub(flags: argparse.Namespace) -> str:
    """A hub that is busy or out of reach is asked again, since that says nothing about the revision."""
    from huggingface_hub import constants, errors

    ask = partial(_name, flags.model, os.environ.get(COMMIT_VARIABLE) or flags.revision, flags.hf_token)
    for _ in range(0 if constants.HF_HUB_OFFLINE else HUB_TRIES):
        with suppress(errors.LocalEntryNotFoundError):
            return ask()
        time.sleep(HUB_RETRY_SECONDS)
    return ask()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has errors of its own
        raise WeightsUnavailable(" ".join(f"{type(error).__name__}: {error}".split())) from error


def _uses_modelscope() -> bool:
    """Its repositories are not the hub's."""
    return os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")


def _identify(flags: argparse.Namespace) -> tuple[Weights, list[str]]:
    models = [flags.model]
    if verifier := _verifier_of(flags):
        models.append(verifier)
    # vLLM would look for the model's commit in the verifier's repository too, or in the one that has the config.
    can_pin = _is_on_hub(flags.model) and not verifier and not _is_on_hub(flags.hf_config_path or "/")
    revision = (can_pin and os.environ.get(COMMIT_VARIABLE)) or flags.revision
    adapters = [_on_disk(module, flags.hf_token) for module in flags.lora_modules if module]
    sources = [*models, *(each["path"] for each in adapters)]
    stamps = {source: _stamp(source) for source in sources if not _is_on_hub(source)}
    names = [_name(source, revision, flags.hf_token) for source in sources]
    pinning = ["--lora-modules", *map(json.dumps, adapters)] if adapters else []
    if can_pin:
        pinning.append(f"--revision={names[0]}")
        if flags.tokenizer not in (None, flags.model) and not flags.tokenizer_revision:
            pinning.append(f"--tokenizer-revision={flags.revision or 'main'}")  # or it would get the model's
    return Weights(names[0] if len(names) == 1 else _digest(names), names[0] if can_pin else None, stamps), pinning


def _read_flags(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--model", default=arguments[0])
    for flag in (
        "--revision",
        "--tokenizer",
        "--tokenizer-revision",
        "--hf-config-path",
        "--hf-token",
        "--load-format",
    ):
        parser.add_argument(flag, nargs="?")
    parser.add_argument("--lora-modules", nargs="*", default=[])
    # vLLM reads "_" in a flag's name as "-".
    with_dashes = [re.sub(r"^--[^=]*", lambda name: name[0].replace("_", "-"), each) for each in arguments]
    return parser.parse_known_args(with_dashes)[0]


def _verifier_of(flags: argparse.Namespace) -> str | None:
    """A checkpoint in the format of speculators is only a drafter, and names the model that vLLM serves with it."""
    folder = Path(flags.model)
    if _is_on_hub(flags.model):
        folder = snapshot(flags.model, os.environ.get(COMMIT_VARIABLE) or flags.revision, flags.hf_token, CONFIGS)
    config = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").is_file() else {}
    return str(config["speculators_config"]["verifier"]["name_or_path"]) if "speculators_config" in config else None


def _on_disk(module: str, token: str | None) -> dict[str, str]:
    """Takes an adapter as NAME=PATH or JSON. One on the hub is fetched now, or vLLM could later get another commit."""
    name, _, path = module.partition("=")
    adapter: dict[str, str] = json.loads(module) if module.startswith("{") else {"name": name, "path": path}
    path = str(Path(adapter["path"]).expanduser())
    return adapter | {"path": str(snapshot(path, None, token, None)) if _is_on_hub(path) else path}


def _is_on_hub(source: str) -> bool:
    return not (source.startswith(("/", "s3://")) or Path(source).exists())


def _name(source: str, revision: str | None, token: str | None) -> str:
    if _is_on_hub(source):
        return snapshot(source, revision, token, CONFIGS).name
    if source.startswith("s3://"):
        return _stamp(source)
    files = _model_files(Path(source))
    progress = WeightsProgress(sum(each.stat().st_size for each in files))
    with ThreadPoolExecutor(READERS) as readers:
        return _digest(readers.map(partial(hash_of_file, count=progress.add), files))


def snapshot(repository: str, revision: str | None, token: str | None, files: list[str] | None) -> Path:
    """Asks the hub, or its cache if the hub is out of reach. The folder is named after its commit."""
    from huggingface_hub import snapshot_download  # which reads HF_HOME as it is imported

    return Path(str(snapshot_download(repository, revision=revision, allow_patterns=files, token=token)))


def _stamp(source: str) -> str:
    if source.startswith("s3://"):
        return _digest(list_objects(source))
    return _digest((each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in _model_files(Path(source)))


def _model_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files = sorted(each for each in path.iterdir() if LOADED.fullmatch(each.name) and each.is_file())
    has_safetensors = any(each.suffix == ".safetensors" for each in files)
    return [each for each in files if not (has_safetensors and each.suffix in PICKLED)]


def hash_of_file(path: Path, count: Callable[[int], None] = lambda _: None) -> tuple[str, str]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**23):
            digest.update(piece)
            count(len(piece))
    return path.name, digest.hexdigest()


def s3_client() -> Any:
    """Has the same settings as vLLM's loader."""
    import boto3  # which that loader needs too
    import botocore.config

    style = "path" if os.environ.get("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING") == "0" else "auto"
    signature = botocore.UNSIGNED if os.environ.get("RUNAI_STREAMER_S3_UNSIGNED") == "1" else None
    config = botocore.config.Config(s3={"addressing_style": style}, signature_version=signature)
    return boto3.Session().client("s3", config=config)


def bucket_and_prefix(uri: str) -> tuple[str, str]:
    bucket, _, prefix = f"{uri.removeprefix('s3://').rstrip('/')}/".partition("/")
    return bucket, prefix


def list_objects(uri: str) -> list[tuple[str, str]]:
    """Lists names and ETags."""
    bucket, prefix = bucket_and_prefix(uri)
    listing = s3_client().get_paginator("list_objects_v2")
    found = (
        each
        for page in listing.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
        for each in page.get("Contents", ())
    )
    named = ((each["Key"].removeprefix(prefix), each["ETag"]) for each in found)
    return [(name, etag) for name, etag in named if LOADED.fullmatch(name)]


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:40]
