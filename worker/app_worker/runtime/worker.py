"""Serve one app over its link."""

import asyncio
import contextvars
import logging
import math
import threading
import time

from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Assignment, Frame, LookRequest
from app_protos.report_pb2 import Manifest
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_worker import lifespan
from app_worker.app import App
from app_worker.runtime import call_spans, shutdown
from app_worker.runtime.adapters import open_call, temporal
from app_worker.runtime.beats import Beats
from app_worker.runtime.diagnostics.look import Looker
from app_worker.runtime.link_call import CallHost
from app_worker.runtime.loading.app_loading import AppLoadError, describe_failure
from app_worker.runtime.routes import route_readers
from app_worker.runtime.slow_calls.sampler import Sampler
from app_worker.threads.loop import Loop
from app_worker.threads.pool import DEFAULT

log = logging.getLogger("app_worker")


async def _no_lifespan(*_: object) -> None:
    """Stands in for an ASGI app that is only being checked."""


def _refuse_green_threads() -> None:
    """Refuse green threads, which would never run: the worker's loop doesn't yield to their hub."""
    if threading.get_ident.__module__.startswith(("gevent", "eventlet")):
        raise AppLoadError(
            "the app has made threads green, with gevent or eventlet, and requests here run on real ones. "
            "Remove the monkey patch, or give it `thread=False`, and raise `threads` instead."
        )


class Worker(CallHost):
    def __init__(self, app: App, assignment: Assignment, loop: Loop, link: Link, slate: Slate) -> None:
        super().__init__(app, assignment, loop, link, slate)
        self._sampler = Sampler(self, assignment) if assignment.slow_after else None
        self.beats = Beats(self, assignment.hang_timeout, self._sampler)
        self.traced: call_spans.Traced | None = None
        self._looker = Looker(self.stacks, assignment.directory, assignment.app)
        self._stop = asyncio.Event()
        self._kill_deadline = math.inf  # when the front will kill this process, as its STOP frame says
        self._routes_are_known = assignment.routes_are_known
        self._own_tasks = asyncio.all_tasks(loop)
        # Calls see the variables that the app set as it was imported, and none of one another's.
        self._context = contextvars.copy_context()
        if app.wsgi or app.grpc:
            _refuse_green_threads()
        if assignment.import_only:
            app.lifespan, app.asgi = None, app.asgi and _no_lifespan
            app.background_tasks.clear()
        route_readers.import_django_urls()
        self._open_pools(assignment)
        link.receiver = self._receive

    async def serve(self) -> bool:
        """Serve until told to stop. Returns whether the app started."""
        ready = False
        try:
            async with (
                lifespan.running(self.app) as (self.state, self.asgi_state),
                self.background.running(self.app.background_tasks.values(), self.state),
            ):
                self.traced = call_spans.start(self.name)
                self._looker.note_start_up()
                self.link.send(0, wire.READY, self._manifest(schemas=False))
                self.beats.start()
                ready = True
                await self._stop.wait()
                self.background.tell_to_stop()
                await self._cancel_calls()
                if self._kill_deadline < math.inf:  # leave a quarter of the time for the lifespan
                    self.background.stop_timeout = 0.75 * (self._kill_deadline - time.monotonic())
        except BaseException as error:
            if ready:
                log.exception("the app's lifespan failed as it shut down")
            else:
                self.link.send(0, wire.FAILED, describe_failure(error).encode())
        return ready

    async def stop_remaining_work(self) -> None:
        """Call this after `serve`, but not under `supervisor dev`, where the front shares the process."""
        await shutdown.stop_remaining_work(self.loop.pools.ledger, self._own_tasks, self._kill_deadline)

    async def _cancel_calls(self) -> None:
        """Cancel all calls, and give them a moment to clean up before the lifespan closes its resources."""
        for call in list(self.calls.values()):
            call.cancel()
        if tasks := [call.task for call in self.calls.values() if call.task]:
            await asyncio.wait(tasks, timeout=0.5)

    def _open_pools(self, assignment: Assignment) -> None:
        pools = [DEFAULT, *self.app.pools.values()]
        width = sum(self.loop.pools.threads_of(pool).width for pool in pools)
        if assignment.max_offloads > width:
            log.warning(
                "max_offloads (%d) exceeds the pools' total width (%d): calls will queue before it acts",
                *(assignment.max_offloads, width),
            )
        for name in set(assignment.pools) - {pool.name for pool in pools}:
            log.warning("apps.toml sets the width of pool %r, which the app does not have", name)

    def _manifest(self, schemas: bool) -> bytes:
        handlers = self.app.handlers.values()
        web = self.app.asgi if self.app.wsgi is None else self.app.wsgi
        manifest = Manifest(
            handlers=[handler.describe(schemas) for handler in handlers], has_web_app=web is not None
        )
        manifest.wsgi = self.app.wsgi is not None
        manifest.background = bool(self.app.background_tasks)
        self.app.servicers.describe(manifest)
        if schemas or not self._routes_are_known:
            manifest.routes.extend(route_readers.list_routes(web))
        temporal.describe(self, manifest)
        return manifest.SerializeToString()

    def _receive(self, frame: Frame, payload: bytes) -> None:
        kind = frame.kind
        if kind == wire.OPEN:
            call = open_call(self, frame, payload)
            if not self.calls:
                self.beats.speed_up()
            self.calls[call.number] = call
            (contextvars.Context() if call.is_threaded else self._context).run(call.start, self.traced)
        elif frame.call in self.calls:
            self.calls[frame.call].receive(frame, payload)
        elif kind == wire.CANCEL:  # the call has ended here, but its answer may still be queued
            self.link.discard(frame.call)
            self.link.send(frame.call, wire.RELEASE)
        elif kind == wire.DRAIN and not frame.call:
            self.draining = True
            self.background.tell_to_stop()
            for call in list(self.calls.values()):
                call.withdraw_if_queued()
        elif kind == wire.STOP:
            self._kill_deadline = frame.deadline or math.inf
            self._stop.set()
        elif kind == wire.INSPECT:
            wanted = LookRequest.FromString(payload).calls
            snapshot = self.stacks.snapshot([*self.calls.values(), *self.background.calls], wanted)
            snapshot.report.CopyFrom(self.beats.report())
            self.link.send(frame.call, wire.ANSWER, snapshot.SerializeToString())
        elif kind == wire.LOOK:
            look = self._looker.look(
                LookRequest.FromString(payload), [*self.calls.values(), *self.background.calls]
            )
            self.link.send(frame.call, wire.ANSWER, look.SerializeToString())
        elif kind == wire.EXPLAIN and self._sampler:
            answer = self._sampler.explain(wire.SlowCalls.FromString(payload))
            self.link.send(frame.call, wire.ANSWER, answer.SerializeToString())
        elif kind == wire.DESCRIBE:
            self.link.send(frame.call, wire.ANSWER, self._manifest(schemas=True))
