"""The router: one OpenAI-compatible server in front of a resource's prefill and decode engines.

Start at `http.server.Server._handle`, which shows a request from top to bottom. Each package may import only those
below it.

    http        The server, the key check and the reply. Its `limits` bound what a client can cost.
    request     Sends a request where it was placed, asks for a new placement after a failure, and resumes streams.
    codecs      Reads and writes the bodies of each API. It does no I/O.
    telemetry   Metrics, logs and traces. It decides nothing.
    scheduling  Decides who serves each attempt, and when to stop trying. It does no I/O.
    fleet       Knows which endpoints and pairs exist, and how they are.

A lower package reaches a higher one only through the events that `router.Router` connects. They share `budget`, which
bounds the memory of bodies; `clock`, which leaves out the time when the router itself was stalled; and `supervisor`,
which keeps background tasks alive. `main` runs it all. `model_router` is a separate server, which stands in front of
several resources' routers.
"""
