"""Takes keys and tokens out of what goes into a bug report, and the errors that may quote a prompt. It does no I/O.

Where it can, it keeps only what is known to be harmless, since nobody can list every way to give a secret. Whatever is
taken out of an object for being secret is also taken out of all other text, such as a log that repeats it.
"""

import json
import re
from typing import Any

from kvpush_cli.diagnose.engine_logs import HIDDEN, without_text
from kvpush_operator.api.rules import ENGINE_CONTAINER, INSTALLER_CONTAINER, ROUTER_CONTAINER

OWN_CONTAINERS = (ENGINE_CONTAINER, INSTALLER_CONTAINER, ROUTER_CONTAINER)
SHORTEST_SECRET = 8  # a shorter value, such as true, would be found in any text
SECRET_NAME = re.compile(
    r"(?i)secret|passw|credential|auth|headers|cookie|salt|(key|token|hf.tok?e?)(?![a-z])|api.?keys"
)
HARMLESS_FIELDS = ("key", "topologyKey", "pairingKey", "secretName", "restartToken", "kvpush.io/pairing-key")
HARMLESS_VARIABLE = re.compile(
    r"(KVPUSH|VLLM|NCCL|NIXL|FI|UCX|CUDA|TORCH|PYTORCH|OMP|TRITON|GLOO)_.*|HF_HOME|HF_HUB_.*"
)
HARMLESS_ANNOTATION = re.compile(r"kvpush\.io/.*|.*kubernetes\.io/(?!last-applied).*")
SECRET_FORMS = re.compile(
    r"hf_[A-Za-z0-9]{20,}|\bsk-[-\w]{16,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}|\beyJ[-\w]+\.[-\w]+\.[-\w]+"
    r"|(?<=[Bb]earer )[^\s\"']+|(?<=://)[^/@\s\"']+(?=@)|(?<=\w\?)\w+=[^\s\"']+"
)
QUOTED_ERROR = re.compile(
    r"(?s)(Last error: |ended with status \d+: |ran out of GPU memory: |vLLM says: )(.*)"
)  # in the status


class Redactor:
    """Pass every object through `manifest` before any text through `text`."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def manifest(self, part: Any, field: str = "") -> Any:
        if isinstance(part, str):
            return self._string(part, field)
        if isinstance(part, list):
            return self._arguments(part) if field == "args" else [self.manifest(each, field) for each in part]
        if not isinstance(part, dict):
            return part
        cleaned = {name: self.manifest(value, name) for name, value in part.items() if name != "managedFields"}
        if field in ("env", "httpHeaders") and "value" in part and not _is_harmless_variable(str(part.get("name"))):
            cleaned["value"] = self._hide(part["value"])
        elif field == "revisions" and "spec" in part:  # the status holds each as JSON text
            cleaned["spec"] = json.dumps(self.manifest(json.loads(part["spec"])))
        elif field == "annotations":
            cleaned |= {name: HIDDEN for name in part if not HARMLESS_ANNOTATION.fullmatch(name)}
        elif field == "terminated" and "message" in part:  # the end of a log
            cleaned["message"] = without_text(part["message"])
        elif field == "exec" or (field.lower().endswith("containers") and part.get("name") not in OWN_CONTAINERS):
            cleaned |= {name: HIDDEN for name in ("command", "args") if name in part}
        return cleaned

    def text(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return SECRET_FORMS.sub(HIDDEN, text)

    def _string(self, value: str, field: str) -> str:
        if field in ("message", "cause", "problem"):
            return without_quoted_error(value)
        return self._hide(value) if SECRET_NAME.search(field) and field not in HARMLESS_FIELDS else value

    def _arguments(self, arguments: list[Any]) -> list[Any]:
        cleaned, follows_secret_flag = [], False
        for item in map(str, arguments):
            name, equals, value = item.partition("=")
            if item.startswith("-") and " " not in name and not SECRET_NAME.search(value):
                follows_secret_flag = bool(SECRET_NAME.search(name))
                cleaned.append(f"{name}={self._hide(value)}" if equals and follows_secret_flag else item)
            else:
                cleaned.append(self._hide(item) if follows_secret_flag or SECRET_NAME.search(item) else item)
        return cleaned

    def _hide(self, value: object) -> str:
        """A secret inside JSON may be logged by itself, so each of its long words with a digit is hidden too."""
        words = re.findall(r"(?=[-\w+/.]*\d)[-\w+/.]{16,}", str(value)[:4096]) if SECRET_NAME.search(str(value)) else []
        self._secrets |= {each for each in (str(value), *words) if len(each) >= SHORTEST_SECRET}
        return HIDDEN


def without_quoted_error(message: str) -> str:
    return QUOTED_ERROR.sub(lambda found: found[1] + without_text(found[2]), message)


def _is_harmless_variable(name: str) -> bool:
    is_ours = name.startswith("KVPUSH_") and name.endswith(("_FILE", "PAIRING_KEY"))
    return is_ours or bool(HARMLESS_VARIABLE.fullmatch(name) and not SECRET_NAME.search(name))
