"""A WebSocket to an ASGI app."""

from app_protos import link_pb2 as wire
from app_protos.formats.web_request import Request
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.runtime.adapters.asgi.asgi_call import AsgiCall, ClientDisconnected, Message, pack_headers
from app_worker.runtime.link_call import CallHost


class WebSocketCall(AsgiCall):
    _accepted = False

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, request: Request) -> None:
        super().__init__(host, frame, request)
        del self.scope["method"]
        self.scope.update(
            type="websocket",
            asgi={"version": "3.0", "spec_version": "2.4"},
            subprotocols=request.subprotocols.split(",") if request.subprotocols else [],
            extensions={"websocket.http.response": {}},
        )
        self._inbox.append(({"type": "websocket.connect"}, 0))

    async def serve(self) -> None:
        await self._run_app()
        if not (self._responding or self._client_gone or self.answered or self.cancelled):
            raise RuntimeError("ASGI callable returned without completing handshake.")
        self.answer()

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            content = {"text": payload.decode()} if frame.text else {"bytes": payload}
            self._inbox.append(({"type": "websocket.receive", **content}, len(payload) + FRAME_COST))
        elif frame.kind == wire.DISCONNECT:
            self._granted = True
            self._client_left(
                {"type": "websocket.disconnect", "code": frame.status, "reason": payload.decode()}
            )
        super().receive(frame, payload)

    async def asgi_send(self, message: Message) -> None:
        kind = message["type"]
        if self._client_gone:
            raise ClientDisconnected
        if self.answered:
            raise RuntimeError(f"Unexpected ASGI message '{kind}', after sending 'websocket.close'.")
        if kind == "websocket.send" and self._accepted:
            if message.get("bytes") is not None:
                await self.emit(bytes(message["bytes"]))
            elif message.get("text") is not None:
                await self.emit(message["text"].encode(), text=True)
        elif kind == "websocket.close" and self._accepted == self._responding:
            code, reason = message.get("code", 1000), message.get("reason") or ""
            closed = {
                "type": "websocket.disconnect",
                "code": code if self._accepted else 1006,
                "reason": reason,
            }
            self._finish(closed, reason.encode(), code)
        elif kind == "websocket.accept" and not self._responding:
            self._accepted = self._responding = True
            packed = pack_headers(message.get("headers", ()))
            await self.emit(b"", status=101, headers=packed, subprotocol=message.get("subprotocol"))
        elif kind == "websocket.http.response.start" and not self._responding:
            self._start_response(message)
        elif kind == "websocket.http.response.body" and self._responding and not self._accepted:
            await self._send_body(message, {"type": "websocket.disconnect", "code": 1006})
        else:
            raise RuntimeError(f"Unexpected ASGI message '{kind}' at this point of a WebSocket.")
