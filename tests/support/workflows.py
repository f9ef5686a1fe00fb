"""A real Temporal server, and a workflow that runs one activity as a test asks."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import Sequence
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue, RetryPolicy
from temporalio.converter import DataConverter
from temporalio.service import RPCError
from temporalio.worker import Interceptor, Worker, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from programs import server


def temporal_server(port, database):
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--log-level", "never"]
    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    return server(*command, "--port", port, "--db-filename", database, port=port, env=env)


@workflow.defn(sandboxed=False, dynamic=True)
class OneActivity:
    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> RawValue:
        self.options = options = workflow.payload_converter().from_payload(arguments[0].payload)
        cancellation = "WAIT_CANCELLATION_COMPLETED" if options.get("wait_for_cancellation") else "TRY_CANCEL"
        return await workflow.execute_activity(
            workflow.info().workflow_type,
            args=arguments[1:],
            result_type=RawValue,
            task_queue=options["queue"],
            start_to_close_timeout=timedelta(seconds=options.get("timeout", 100)),
            heartbeat_timeout=timedelta(seconds=options.get("heartbeat", 30)),
            retry_policy=RetryPolicy(timedelta(seconds=0.1), maximum_attempts=options.get("attempts", 0)),
            cancellation_type=workflow.ActivityCancellationType[cancellation],
        )


class AddHeaders(Interceptor):
    """Gives the activity the option `headers`."""

    def workflow_interceptor_class(self, input):
        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input):
                wanted, encode = workflow.instance().options.get("headers", {}), workflow.payload_converter()
                input.headers = {name: encode.to_payload(value) for name, value in wanted.items()}
                return super().start_activity(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


def cause(run, *arguments, **options):
    """Why the activity failed."""
    with pytest.raises(WorkflowFailureError) as raised:
        run(*arguments, **options)
    return raised.value.cause.cause


class Workflows:
    """Runs them on a loop of its own, so that tests can block."""

    def __init__(self, port, converter=DataConverter.default, queue="flows"):
        self.port = port
        self._queue = queue
        self.address = f"127.0.0.1:{port}"
        self._converter = converter
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def begin(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work):
        return self.begin(work).result(150)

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
                    self.client = await Client.connect(self.address, data_converter=self._converter)
                    await self.client.count_workflows()
                    return Worker(
                        self.client,
                        task_queue=self._queue,
                        workflows=[OneActivity],
                        interceptors=[AddHeaders()],
                        max_cached_workflows=0,
                    )
                await asyncio.sleep(0.1)

    def start(self, activity, *arguments, result_type=None, id=None, **options):
        starting = self.client.start_workflow(
            activity,
            args=[options, *arguments],
            id=id or uuid.uuid4().hex,
            task_queue=self._queue,
            result_type=result_type,
        )
        return self.wait(starting)

    def run(self, *arguments, **options):
        return self.wait(self.start(*arguments, **options).result())
