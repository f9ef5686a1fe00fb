"""pygrpc-native's server, as a door needs it. This leans on its insides, so its minor version is pinned."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from pygrpc_native._native import EVENT_CANCEL, STREAM_FULL, STREAM_SENT, NativeGrpcFront
from pygrpc_native.aio import Server

log = logging.getLogger("app_supervisor")

_SMALL = 1 << 20  # far below any limit that the stock path applies
_SPIN_SECONDS = 0.0001
_TURN_SECONDS = 0.0005  # for streams, before other calls have the loop back
_GATEWAY_CALL = "/app_supervisor.v1.Gateway/Call"


class _Unary:
    """Runs Gateway.Call with no task, and is its context. The stock layers cost more than the door does."""

    _code = grpc.StatusCode.OK
    _details = ""
    _trailers: Any = ()
    work: Coroutine[asyncio.Future[None], None, Any]

    def __init__(
        self, front: NativeGrpcFront, number: int, details: Any, running: dict[int, "_Unary"]
    ) -> None:
        self._front, self._number, self._running = front, number, running
        self._metadata, _, self._seconds = details
        running[number] = self

    def step(self, _: object = None) -> None:
        if self._number not in self._running:  # its client has gone
            return
        try:
            self.work.send(None).add_done_callback(self.step)
        except StopIteration as returned:
            if self._code is grpc.StatusCode.OK:
                self._front.respond(self._number, returned.value.SerializeToString())
            else:
                self._front.fail(self._number, self._code.value[0], self._details, self._trailers)
            del self._running[self._number]
        except Exception:
            self._front.fail(self._number, grpc.StatusCode.UNKNOWN.value[0], "the front failed; see its log")
            del self._running[self._number]
            log.exception("a gRPC call failed in the front")

    def invocation_metadata(self) -> Any:
        return self._metadata

    def time_remaining(self) -> Any:
        return self._seconds

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    def set_details(self, details: str) -> None:
        self._details = details

    def set_trailing_metadata(self, trailers: Any) -> None:
        self._trailers = trailers


class NativeServer(Server):
    def __init__(self, options: list[tuple[str, Any]]) -> None:
        super().__init__(options=options, io_threads=1)
        self._front_args["metrics"] = True
        self._turn_ends = 0.0
        self._running: dict[int, _Unary] = {}
        # Each stream whose reader is behind parks a thread of the default executor, made on demand.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1_000_000, "front"))

    async def stop(self, grace: float | None) -> None:
        """Its own `stop` waits for handlers only, and drops the replies that it has yet to write."""
        give_up = monotonic() + (grace or 0)
        while self._unfinished() and monotonic() < give_up:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)  # a call counts as finished once its last frames are queued
        await super().stop(None)

    def _on_events(self, events: list[tuple[Any, ...]]) -> None:
        assert self._front
        for event in events:
            kind, number, method, payload, _, details = event
            if kind == EVENT_CANCEL:
                if unary := self._running.pop(number, None):
                    unary.work.close()
                    continue
            elif self._table[method][0] == _GATEWAY_CALL and len(payload) < _SMALL and not self._stopping:
                handler: Any = self._table[method][1]
                with contextlib.suppress(DecodeError):  # the stock path has the status for that
                    request = handler.request_deserializer(payload)
                    unary = _Unary(self._front, number, details, self._running)
                    unary.work = handler.unary_unary(request, unary)
                    unary.step()
                    continue
            super()._on_events([event])

    async def _send(self, call: Any, context: Any, response: Any) -> bool:
        """Its queue holds one item. That is taken in microseconds, far less than a wait on a thread costs."""
        assert self._front
        data, began = response.SerializeToString(), monotonic()
        while (outcome := self._front.stream_try_send(call.call_id, data)) == STREAM_FULL:
            if monotonic() > began + _SPIN_SECONDS:
                return await asyncio.to_thread(self._front.stream_send, call.call_id, data)
            os.sched_yield()
        if began > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + _TURN_SECONDS
        return outcome == STREAM_SENT

    def _unfinished(self) -> bool:
        assert self._front
        counts: Any = self._front.metrics()
        return any(
            method["started"] > sum(status["count"] for status in method["status"].values())
            for method in counts["methods"].values()
        )
