"""The OpenAI-compatible front door: it picks a pair of engines for each request, and runs both legs.

`server` takes a request, `body` reads it, `admission` and `picker` place it, `dispatch` tries it until it is
served, `handoff` runs one try, and `relay` passes the answer on. `fleet` knows which engines there are.
"""
