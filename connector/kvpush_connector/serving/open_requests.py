"""Counts the bytes sent for each open request. By that a router can tell a dead connection from a quiet answer."""

from kvpush_connector.asgi import AsgiApp, Message, Receive, Scope, Send


class OpenRequests:
    def __init__(self) -> None:
        self.sent_bytes: dict[str, int] = {}  # by the router's id, for each request that has wholly arrived

    async def serve(self, app: AsgiApp, scope: Scope, receive: Receive, send: Send) -> None:
        if not (request_id := dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")):
            return await app(scope, receive, send)

        async def note_arrival() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self.sent_bytes.setdefault(request_id, 0)
            return message

        async def count(message: Message) -> None:
            self.sent_bytes[request_id] = self.sent_bytes.get(request_id, 0) + len(message.get("body", b""))
            await send(message)

        try:
            await app(scope, note_arrival, count)
        finally:
            self.sent_bytes.pop(request_id, None)
