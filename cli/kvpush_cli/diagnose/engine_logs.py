"""Takes prompts and answers out of an engine's log. It does no I/O.

vLLM can write a request's text anywhere: in a warning, in an error's message, quoted or not, over several lines. So
once an engine serves, a line keeps only its time and origin, and whatever is of a form known to be safe.
"""

import re

HIDDEN = "[redacted]"
STARTING = "kvpush: starting engine"
SERVING = re.compile(r"Application startup complete\.|Available routes|Received request|Avg prompt throughput")
LOADED = re.compile(r"Model loading took")  # the last sure word of a headless pod, which has no API server
ORIGIN = re.compile(
    r"(\([\w:]+ pid=\d+\) )*((DEBUG|INFO|WARNING|ERROR|CRITICAL):? +([\d-]+ [\d:]+ )?(\[[\w./]+:\d+\] )?)?"
)
SAFE = re.compile(
    r" *Traceback \(most recent call last\):"
    r'| *File "[-\w./]*(-packages|kvpush_connector)/[-\w./]+", line \d+, in [\w<>]+'
    r"|[\w.]*(Error|Exception)\b(: (CUDA error: [a-z -]+|CUDA out of memory|NCCL error)|$)?"
    r"|Engine \d+: Avg [-\w ,.:%/]+$"
    r"|kvpush: [^'\"]*"
    r"|Application (startup|shutdown) complete\."
)


def engine_log(log: str) -> str:
    """What vLLM logs before it serves has no prompt, and is kept whole."""
    serving = (LOADED if "headless" in log else SERVING).search(log) or SERVING.search(log)
    at = log.rfind("\n", 0, serving.start()) + 1 if serving else len(log)
    at = at if STARTING in log[:at] else 0  # the beginning of a log may be gone
    return log[:at] + without_text(log[at:])


def without_text(log: str) -> str:
    def cleaned(line: str) -> str:
        origin = ORIGIN.match(line)
        end = origin.end() if origin else 0
        end = safe.end() if (safe := SAFE.match(line, end)) else end
        return line[:end] + HIDDEN * (end < len(line))

    return "\n".join(map(cleaned, log.splitlines()))
