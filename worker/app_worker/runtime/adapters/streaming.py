"""The base class for calls that stream both ways, which gives credit for their input."""

from app_protos import link_pb2 as wire
from app_protos.transport.link import BATCH_BYTES
from app_worker.runtime.link_call import LinkCall


class ReceivingCall(LinkCall):
    """A call whose client may send more after OPEN."""

    input_requested = False
    _credit_owed = 0

    @property
    def largest_piece(self) -> int:
        """The most of a web response's body that one frame may carry."""
        return min(self.window // 2, self.host.max_message, BATCH_BYTES)

    async def emit_body(self, body: bytes) -> None:
        """Send part of a web response's body, in as many frames as it needs."""
        for at in range(0, len(body), self.largest_piece):
            await self.emit(body[at : at + self.largest_piece])

    def request_input(self) -> None:
        """Give the front its first credit, without which it reads no more from the client.

        Until then, a call that never started can go whole to another worker, and `100 Continue` is not sent.
        """
        if not self.input_requested:
            self.input_requested = True
            self.host.link.send(self.number, wire.CREDIT, size=self.window)

    def consumed(self, cost: int) -> None:
        """Note that the app has read input worth `cost`. Credit is returned half a window at a time."""
        self._credit_owed += cost
        if self._credit_owed > self.window // 2:
            self.host.link.send(self.number, wire.CREDIT, size=self._credit_owed)
            self._credit_owed = 0
