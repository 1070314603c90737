"""Turns a write that failed into a problem for the status, unless it may pass by itself."""

import re

from kvpush_common.kube import KubeError
from kvpush_operator.planning.problems import Problem
from kvpush_operator.runtime.applier import NameTaken

REFUSED = (400, 403, 422)  # the API server will give the same answer until someone acts
# Kueue's refusal names only its webhook, and other projects use that name too. So the advice says "if".
RESIZE_REFUSED = re.compile(r'"vstatefulset\.kb\.io".*spec\.replicas.*immutable')
KUEUE_ADVICE = "If Kueue has adopted the StatefulSet, use a namespace that has no LocalQueue named default."


def explain_refusal(error: NameTaken | KubeError) -> Problem | None:
    if isinstance(error, NameTaken):
        return Problem("NameTaken", f"{error}. Remove it, or give this resource another name.")
    if RESIZE_REFUSED.search(str(error)):
        return Problem("ChildRefused", f"The API server refused a child: {error}. {KUEUE_ADVICE}")
    if error.status in REFUSED or "failed to create typed patch object" in str(error):  # a misspelt field is a 500
        return Problem("ChildRefused", f"The API server refused a child: {error}")
    return None
