"""Keep one Temporal worker polling for each app that has a queue and could run a call."""

import asyncio
import logging
from datetime import timedelta
from time import monotonic

import anyio
from temporalio.worker import FixedSizeSlotSupplier, PollerBehaviorSimpleMaximum, Worker, WorkerTuner

from app_protos.errors import shorten
from app_supervisor.config.settings import TemporalSettings
from app_supervisor.doors.temporal.attempts import Attempts, any_activity
from app_supervisor.doors.temporal.server_connection import ServerConnection
from app_supervisor.doors.temporal.slots import MOST_POLLS, ActivitySlots, should_poll
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import backoff

log = logging.getLogger("app_supervisor")

_THROTTLE = timedelta(seconds=1)  # cancellation arrives only in the reply to a heartbeat


class TemporalDoor:
    def __init__(self, apps: Apps, settings: TemporalSettings) -> None:
        self.connection = ServerConnection(settings)
        self.ended = asyncio.Event()  # `run` has returned
        self._apps = apps
        self._changed = asyncio.Event()
        self._closed = False
        apps.observers.append(lambda _: self._changed.set())

    def close(self) -> None:
        """Stop polling."""
        self._closed = True
        self._changed.set()

    async def run(self) -> None:
        """Returns after `close`, once every activity that it took has been reported."""
        stops: dict[tuple[Keeper, str], asyncio.Event] = {}
        async with anyio.create_task_group() as pollers:
            while stops or not self._closed:
                self._changed.clear()
                wanted = {
                    (keeper, queue)
                    for keeper in self._apps.keepers.values()
                    if (queue := keeper.queue.settings.task_queue)
                    and should_poll(keeper)
                    and not self._closed
                }
                for key in stops.keys() - wanted:
                    stops.pop(key).set()
                for key in wanted - stops.keys():
                    stops[key] = asyncio.Event()
                    pollers.start_soon(self._poll, *key, stops[key])
                if not self._closed:
                    await self._changed.wait()
        self.ended.set()

    async def _poll(self, keeper: Keeper, queue: str, stop: asyncio.Event) -> None:
        failures = 0
        while not stop.is_set():
            began = monotonic()
            try:
                await self._run_worker(keeper, queue, stop)
            except Exception as error:
                keeper.queue.cannot_poll = True
                failures = 1 if monotonic() - began > 60 else failures + 1
                if failures & (failures - 1) == 0:  # after 1, 2, 4, 8... failures
                    why = shorten(str(error.__cause__ or error), 500)
                    log.warning("can't poll Temporal; trying again: %s", why, extra={"app": keeper.name})
                with anyio.move_on_after(backoff(failures, 5)):
                    await stop.wait()
        keeper.queue.cannot_poll = False

    async def _run_worker(self, keeper: Keeper, queue: str, stop: asyncio.Event) -> None:
        attempts = Attempts(keeper.queue, self.connection.open_address)
        unused = FixedSizeSlotSupplier(2)
        worker = Worker(
            await self.connection.client(),
            task_queue=queue,
            activities=[any_activity],
            interceptors=[attempts],
            tuner=WorkerTuner.create_composite(
                activity_supplier=ActivitySlots(keeper, attempts.calls),
                workflow_supplier=unused,
                local_activity_supplier=unused,
                nexus_supplier=unused,
            ),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(MOST_POLLS),
            max_heartbeat_throttle_interval=_THROTTLE,
            default_heartbeat_throttle_interval=_THROTTLE,
            graceful_shutdown_timeout=timedelta(days=3650),  # it is the keeper that bounds a drain
        )
        keeper.queue.cannot_poll = False
        log.info("polling the Temporal queue %s", queue, extra={"app": keeper.name})

        async def shut_down_when_told() -> None:
            await stop.wait()
            await worker.shutdown()

        # Plain tasks: a cancelled SDK worker still waits for its activities, and cancellation here must not.
        tasks = asyncio.create_task(worker.run()), asyncio.create_task(shut_down_when_told())
        try:
            await asyncio.wait(tasks[:1])
            tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()
