"""The private listener that workers dial. A worker proves itself with the token that it was forked with."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator

from app_protos.transport.link import Link
from app_protos.transport.link_stream import Answering, LinkStream
from app_supervisor.processes.workers.forked import ForkedWorker


class LinkListener:
    def __init__(self) -> None:
        # Abstract, so that there is no path to outgrow, to clean up, or to be closed to another user.
        self.name = f"app-supervisor-{secrets.token_hex(16)}"
        self._expected: dict[str, ForkedWorker] = {}

    async def listen(self) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_unix_server(lambda: Answering(self._attach), f"\0{self.name}", backlog=4096)

    @contextlib.contextmanager
    def expecting(self, worker: ForkedWorker) -> Iterator[None]:
        self._expected[worker.token] = worker
        try:
            yield
        finally:
            self._expected.pop(worker.token, None)

    def _attach(self, token: str, stream: LinkStream) -> Link | None:
        if (worker := self._expected.pop(token, None)) is None:
            return None

        def on_closed(_: object) -> None:
            worker.unlinked.set_result(None)
            worker.kill()  # a worker without a link is useless, though it is nearly always dead already

        worker.linked.set_result(None)
        stream.closed.add_done_callback(on_closed)
        return worker.link
