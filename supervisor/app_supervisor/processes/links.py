"""The private listener that workers dial. A worker proves itself with the token that it was forked with."""

import logging
import secrets
from typing import Any

import grpc

from app_protos.link import GRPC_OPTIONS, METHOD, TOKEN_HEADER
from app_supervisor.processes.forked import ForkedWorker

log = logging.getLogger("app_supervisor")


class Links:
    def __init__(self) -> None:
        # Abstract, so that there is no path to outgrow, to clean up, or to be closed to another user.
        self.address = f"unix-abstract:app-supervisor-{secrets.token_hex(16)}"
        self.expected: dict[str, ForkedWorker] = {}
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        _, service, method = METHOD.split("/")
        handlers: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(self._attach)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        self._server.add_insecure_port(self.address)

    async def start(self) -> None:
        await self._server.start()

    async def _attach(self, _: object, context: Any) -> None:
        worker = self.expected.pop(dict(context.invocation_metadata()).get(TOKEN_HEADER, ""), None)
        if worker is None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "not a worker of this supervisor")
            return
        worker.linked.set_result(None)
        try:
            await worker.link.run(context.read, context.write)
        except Exception:
            log.exception("the link to worker %d broke; it will be replaced", worker.pid)
        finally:
            worker.unlinked.set_result(None)
            worker.kill()  # it is nearly always dead already, and of no use if not
