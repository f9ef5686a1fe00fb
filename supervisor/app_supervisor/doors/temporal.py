"""The Temporal door: an app with a `task_queue` offers its handlers as activities."""

import asyncio
import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import TLSConfig
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    Worker,
    WorkerTuner,
)

from app_protos import gateway_pb2, headers
from app_protos.errors import CallError, shorten
from app_supervisor.config.loading import read_text
from app_supervisor.config.settings import TemporalSettings
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.states import State, backoff
from app_supervisor.routing.call import Call
from app_supervisor.routing.route import Route
from app_supervisor.tasks import first_of, spawn

log = logging.getLogger("app_supervisor")

_ENCODINGS = {
    gateway_pb2.JSON: b"json/plain",
    gateway_pb2.BYTES: b"binary/plain",
    gateway_pb2.PROTOBUF: b"binary/protobuf",
}
_PAYLOAD_LIMIT = 2 * 1024 * 1024 - 4096  # Temporal's, less room for what wraps it
_THROTTLE = timedelta(seconds=1)  # cancellation arrives only in the reply to a heartbeat


class TemporalDoor:
    """Keeps one Temporal worker polling for each app that has a queue and could run a call."""

    def __init__(self, apps: Apps, settings: TemporalSettings) -> None:
        self._apps = apps
        self._settings = settings
        self._polling: dict[tuple[Keeper, str], asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._changed = asyncio.Event()
        self._closed = False
        # Its own logging would write to standard error, where it could block.
        forwarding = LogForwardingConfig(logging.getLogger("temporalio"), append_log_fields_to_message=False)
        self._runtime = Runtime(
            telemetry=TelemetryConfig(logging=LoggingConfig(TelemetryFilter("WARN", "ERROR"), forwarding))
        )
        # It logs each failure, with its text.
        logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
        apps.observers.append(self._changed.set)
        spawn(self._follow_apps())

    def close(self) -> set[asyncio.Task[None]]:
        """Stop polling. The tasks end once their activities have been reported."""
        self._closed = True
        self._changed.set()
        return set(self._tasks)

    def read_key_again(self) -> None:
        if self._client:
            self._client.api_key = self._api_key()

    async def _follow_apps(self) -> None:
        while True:
            self._changed.clear()
            wanted = {
                (keeper, keeper.route.settings.task_queue)
                for keeper in self._apps.keepers.values()
                if keeper.route.settings.task_queue and _could_run(keeper) and not self._closed
            }
            for key in self._polling.keys() - wanted:
                self._polling.pop(key).set()
            for key in wanted - self._polling.keys():
                self._polling[key] = asyncio.Event()
                self._tasks.add(task := spawn(self._poll(*key, self._polling[key])))
                task.add_done_callback(self._tasks.discard)
            await self._changed.wait()

    async def _poll(self, keeper: Keeper, queue: str, stop: asyncio.Event) -> None:
        failures = 0
        stopping = spawn(stop.wait())
        while not stop.is_set():
            began = monotonic()
            try:
                await self._run_worker(keeper, queue, stopping)
            except Exception as error:
                failures = 1 if monotonic() - began > 60 else failures + 1
                if failures & (failures - 1) == 0:  # ever more rarely
                    why = shorten(str(error.__cause__ or error), 500)
                    log.warning("can't poll Temporal; trying again: %s", why, extra={"app": keeper.name})
                await asyncio.wait([stopping], timeout=backoff(failures, 5))

    async def _run_worker(self, keeper: Keeper, queue: str, stopping: asyncio.Task[Any]) -> None:
        running: set[Call] = set()
        unused = FixedSizeSlotSupplier(2)
        worker = Worker(
            await self._connect(),
            task_queue=queue,
            activities=[_activity(keeper.route, running)],
            tuner=WorkerTuner.create_composite(
                activity_supplier=_Room(keeper, running),
                workflow_supplier=unused,
                local_activity_supplier=unused,
                nexus_supplier=unused,
            ),
            max_heartbeat_throttle_interval=_THROTTLE,
            default_heartbeat_throttle_interval=_THROTTLE,
            graceful_shutdown_timeout=timedelta(days=3650),  # it is the keeper that bounds a drain
        )
        polling = asyncio.create_task(worker.run())
        log.info("polling the Temporal queue %s", queue, extra={"app": keeper.name})
        await first_of(polling, stopping)
        if not polling.done():
            spawn(worker.shutdown())
        await polling

    async def _connect(self) -> Client:
        settings = self._settings
        async with self._connecting:
            if self._client is None:
                files = [
                    Path(path).read_bytes() if path else None
                    for path in (settings.tls_ca, settings.tls_cert, settings.tls_key)
                ]
                secure = bool(any(files) or settings.api_key_file) if settings.tls is None else settings.tls
                tls = TLSConfig(
                    server_root_ca_cert=files[0], client_cert=files[1], client_private_key=files[2]
                )
                self._client = await Client.connect(
                    settings.address,
                    namespace=settings.namespace,
                    api_key=self._api_key(),
                    tls=tls if secure else False,
                    runtime=self._runtime,
                )
            return self._client

    def _api_key(self) -> str | None:
        return read_text(self._settings.api_key_file).strip() if self._settings.api_key_file else None


def _could_run(keeper: Keeper) -> bool:
    refusing = keeper.route.closed or keeper.state in (State.STOPPED, State.FAILED, State.RETRYING)
    return not refusing and (keeper.has_been_ready or keeper.state is State.IDLE)


class _Room(CustomSlotSupplier):
    """Temporal polls only with a permit, so work that this host can't start stays queued for another."""

    def __init__(self, keeper: Keeper, running: set[Call]) -> None:
        self._keeper = keeper
        self._running = running
        self._permits: set[SlotPermit] = set()  # released from any thread
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        async with self._turn:
            while not self._has_room():
                self._freed.clear()
                with contextlib.suppress(TimeoutError):  # other doors' calls end without a word to us
                    await asyncio.wait_for(self._freed.wait(), 0.1)
            self._permits.add(permit := SlotPermit())
            return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        """A poll that is open takes room as an activity does."""

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._permits.discard(ctx.permit)
        self._loop.call_soon_threadsafe(self._freed.set)

    def _has_room(self) -> bool:
        keeper, route = self._keeper, self._keeper.route
        others = len(route.calls) - sum(not call.done for call in self._running)
        if others + len(self._permits) >= route.settings.max_calls:
            return False
        if keeper.serving is None:
            return keeper.state is State.IDLE and not self._permits
        pools = keeper.serving.worker.report.pools
        if keeper.serving.lane.is_late(monotonic()) or any(pool.queued for pool in pools):
            return False
        # Plain `def` handlers run only as many at once as they have threads.
        threads = keeper.serving.worker.manifest.plain_threads
        return not threads or len(self._permits) < threads


def _activity(route: Route, running: set[Call]) -> Callable[..., Any]:
    @activity.defn(dynamic=True)
    async def run(arguments: Sequence[RawValue]) -> RawValue:
        info = activity.info()
        try:
            call = Call(
                info.activity_type,
                _request(arguments),
                _metadata(info, arguments),
                _key(info),
                _timeout(info),
            )
            call.takes_stream = False
            running.add(call)
            try:
                route.submit(call)
                await _heartbeat_until_done(call, info)
            finally:
                call.close()
                running.remove(call)
            return _result(call)
        except CallError as error:
            final = error.reason in ("invalid_request", "too_large") or (
                error.reason == "app_error" and not error.retryable
            )
            message = shorten(error.message, 64 * 1024)
            raise ApplicationError(
                message, error.as_json() | {"message": ""}, type=error.reason, non_retryable=final
            ) from None

    return run


async def _heartbeat_until_done(call: Call, info: activity.Info) -> None:
    interval = min(1.0, info.heartbeat_timeout.total_seconds() / 4) if info.heartbeat_timeout else 1.0
    call.on_progress = lambda _: call.wake()
    while not call.done:
        await asyncio.wait([call.changed()], timeout=interval)
        # A heartbeat replaces the stored details, so an earlier attempt's go on until there are new ones.
        if call.progress not in (b"", b"null") and (call.error or not call.done):
            activity.heartbeat(json.loads(call.progress))
        elif not call.done:
            activity.heartbeat(*info.heartbeat_details)


def _request(arguments: Sequence[RawValue]) -> bytes:
    if len(arguments) > 1:
        raise CallError(
            "invalid_request", f"a handler takes one argument or none; the activity has {len(arguments)}"
        )
    if not arguments:
        return b""
    payload = arguments[0].payload
    if (encoding := payload.metadata.get("encoding", b"")) not in (
        b"binary/null",
        b"json/protobuf",
        *_ENCODINGS.values(),
    ):
        raise CallError(
            "invalid_request", f"the payload's encoding, {encoding[:50].decode('latin-1')}, is not supported"
        )
    return payload.data


def _metadata(info: activity.Info, arguments: Sequence[RawValue]) -> bytes:
    pairs: list[tuple[str, str | bytes]] = [
        (f"temporal-{name.replace('_', '-')}", " ".join(str(getattr(info, name)).splitlines()))
        for name in ("workflow_id", "workflow_run_id", "activity_id", "attempt")
    ]
    if info.heartbeat_details:
        pairs.append(("heartbeat-details-bin", json.dumps(info.heartbeat_details[0], default=str).encode()))
    as_json = any(argument.payload.metadata.get("encoding") == b"json/protobuf" for argument in arguments)
    return headers.PROTOBUF_AS_JSON * as_json + headers.pack_metadata(pairs)


def _key(info: activity.Info) -> str:
    identity = (info.workflow_id, info.workflow_run_id, info.activity_id)
    return "temporal:" + hashlib.sha256(repr(identity).encode()).hexdigest()


def _timeout(info: activity.Info) -> float:
    """By the server's own times, so that this host's clock does not matter."""
    limits = [info.start_to_close_timeout] if info.start_to_close_timeout else []
    if info.schedule_to_close_timeout:
        limits.append(info.schedule_to_close_timeout - (info.started_time - info.scheduled_time))
    return max(1e-9, min(limits).total_seconds()) if limits else 0


def _result(call: Call) -> RawValue:
    if call.error:
        raise call.error
    assert call.target
    if len(call.reply) > _PAYLOAD_LIMIT:
        raise CallError(
            "handler_error", f"the reply has {len(call.reply)} bytes, and Temporal takes 2 MiB at most"
        )
    metadata = {"encoding": _ENCODINGS[call.target.encoding]}
    if call.target.message_type:
        metadata["messageType"] = call.target.message_type.encode()
    return RawValue(Payload(metadata=metadata, data=call.reply))
