"""An HTTP request to an ASGI app."""

from app_protos import link_pb2 as wire
from app_protos.formats.web_request import Request
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.runtime.adapters.asgi.asgi_call import AsgiCall, Message
from app_worker.runtime.link_call import CallHost

_DISCONNECT_SECONDS = 0.02


class HttpCall(AsgiCall):
    def __init__(self, host: CallHost, frame: Frame, payload: bytes, request: Request) -> None:
        super().__init__(host, frame, request)
        more = frame.more_body
        self.input_requested = self._has_body = not more
        if payload or not more:
            self._inbox.append(({"type": "http.request", "body": payload, "more_body": more}, 0))

    async def serve(self) -> None:
        await self._run_app()
        if self._client_gone:
            self.answer(completed=self.completed)
        elif not self.answered and not self.cancelled:
            step = "completing" if self._responding else "starting"
            raise RuntimeError(f"ASGI callable returned without {step} response.")

    def interrupt(self) -> None:
        """Cancel the call, but first send a disconnect to an app that is listening for one.

        Django then cancels its view and closes its connections. Cancellation alone would leave the view's
        task running.
        """
        if self._has_body and not self._disconnect:
            self._disconnect = {"type": "http.disconnect"}
            if self._changed:
                self.wake()
                self.host.loop.call_later(_DISCONNECT_SECONDS, super().interrupt)
                return
        super().interrupt()

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            message = {"type": "http.request", "body": payload, "more_body": frame.more_body}
            self._inbox.append((message, len(payload) + FRAME_COST))
            self._has_body = not frame.more_body
            self.deadline = self.deadline and frame.deadline  # each piece starts the timeout again
        elif frame.kind == wire.DISCONNECT:
            if self._entered:  # a call that has not begun still gets its body, though its client left
                self._inbox.clear()
            self._client_left({"type": "http.disconnect"})
        super().receive(frame, payload)

    async def asgi_send(self, message: Message) -> None:
        kind = message["type"]
        if self.answered:
            if not self._client_gone:
                raise RuntimeError(
                    f"Unexpected ASGI message '{kind}' sent, after response already completed."
                )
        elif kind != (expected := "http.response.body" if self._responding else "http.response.start"):
            raise RuntimeError(f"Expected ASGI message '{expected}', but got '{kind}'.")
        elif self._responding:
            await self._send_body(message, {"type": "http.disconnect"})
        else:
            self._start_response(message)
