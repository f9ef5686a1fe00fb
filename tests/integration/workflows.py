"""A real Temporal server, and a workflow that runs one activity as a test asks."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import Sequence
from datetime import timedelta

from programs import server
from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RawValue, RetryPolicy
from temporalio.service import RPCError
from temporalio.worker import Worker


def temporal_server(port, database):
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--log-level", "never"]
    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    return server(*command, "--port", port, "--db-filename", database, port=port, env=env)


@workflow.defn(sandboxed=False, dynamic=True)
class OneActivity:
    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> RawValue:
        options = workflow.payload_converter().from_payload(arguments[0].payload)
        return await workflow.execute_activity(
            workflow.info().workflow_type,
            args=arguments[1:],
            result_type=RawValue,
            task_queue=options["queue"],
            start_to_close_timeout=timedelta(seconds=options.get("timeout", 100)),
            heartbeat_timeout=timedelta(seconds=options.get("heartbeat", 30)),
            retry_policy=RetryPolicy(timedelta(seconds=0.1), maximum_attempts=options.get("attempts", 0)),
        )


class Workflows:
    """Runs them on a loop of its own, so that tests can block."""

    def __init__(self, port):
        self._port = port
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(150)

    @contextlib.contextmanager
    def running(self):
        worker = self.wait(self._worker())
        self.wait(worker.__aenter__())
        try:
            yield self
        finally:
            self.wait(worker.shutdown())

    async def _worker(self):
        async with asyncio.timeout(60):
            while True:  # the server listens before its namespace exists
                with contextlib.suppress(RuntimeError, RPCError):
                    self.client = await Client.connect(f"127.0.0.1:{self._port}")
                    await self.client.count_workflows()
                    return Worker(
                        self.client, task_queue="flows", workflows=[OneActivity], max_cached_workflows=0
                    )
                await asyncio.sleep(0.1)

    def start(self, activity, *arguments, result_type=None, **options):
        starting = self.client.start_workflow(
            activity,
            args=[options, *arguments],
            id=uuid.uuid4().hex,
            task_queue="flows",
            result_type=result_type,
        )
        return self.wait(starting)

    def run(self, *arguments, **options):
        return self.wait(self.start(*arguments, **options).result())
