"""The router: one OpenAI-compatible server in front of a resource's prefill and decode engines.

A request goes through four packages. Each may import only those below it.

    api         HTTP in and out: the server, the key check, and one codec for each of the four APIs.
    execution   Sends the request where it was placed, and asks for a new placement after a failure.
    scheduling  Decides who serves each attempt, and when to stop trying. It does no I/O.
    fleet       Knows which endpoints and pairs exist, and how they are.

They share `budget`, which bounds the memory of bodies; `clock`, which leaves out the time when the router itself was
stalled; and `supervisor`, which keeps background tasks alive. `router.Router` wires them together, and `main` runs it.
"""
