"""Turns a write that failed into a problem for the status, unless it may pass by itself."""

import re

from kvpush_common.kube import TRANSIENT_ERRORS, KubeError
from kvpush_common.logs import describe_error
from kvpush_common.text import plain_text
from kvpush_operator.errors import NameTaken
from kvpush_operator.plan.problems import Problem

REFUSED = (400, 403, 422)  # the API server will give the same answer until someone acts
# Kueue's refusal names only its webhook, and other projects use that name too. So the advice says "if".
RESIZE_REFUSED = re.compile(r'"vstatefulset\.kb\.io".*spec\.replicas.*immutable')
KUEUE_ADVICE = "If Kueue has adopted the StatefulSet, use a namespace that has no LocalQueue named default."


def explain_refusal(error: Exception) -> Problem | None:
    if isinstance(error, NameTaken):
        return Problem("NameTaken", f"{error}. Remove it, or give this resource another name.")
    if not isinstance(error, TRANSIENT_ERRORS):
        advice = "Look for a malformed value in the pod templates. If there is none, report it with `kvpush diagnose`."
        cause = plain_text(describe_error(error))
        return Problem("CannotReconcile", f"The operator failed on this resource: {cause} {advice}")
    if not isinstance(error, KubeError):
        return None
    if RESIZE_REFUSED.search(str(error)):
        return Problem("ChildRefused", f"The API server refused a child: {error}. {KUEUE_ADVICE}")
    if error.status in REFUSED or "failed to create typed patch object" in str(error):  # a misspelt field is a 500
        return Problem("ChildRefused", f"The API server refused a child: {error}")
    return None
