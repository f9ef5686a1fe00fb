"""A task of atlan-application-sdk, as the activity that its own machinery builds."""

from application_sdk.app import App as AtlanApp
from application_sdk.app import Input, Output, task
from application_sdk.errors.leaves import InvalidInputError
from application_sdk.execution import create_data_converter_for_app
from application_sdk.execution._temporal.activities import get_all_task_activities
from application_sdk.execution._temporal.interceptors.log import LogInterceptor
from application_sdk.execution._temporal.interceptors.metrics import MetricsInterceptor
from application_sdk.execution._temporal.interceptors.outputs import OutputInterceptor
from application_sdk.execution._temporal.interceptors.trace import TraceInterceptor

from app_worker import App


class Text(Input):
    text: str


class Count(Output):
    words: int


class Counter(AtlanApp):
    @task(timeout_seconds=60)
    async def count(self, input: Text) -> Count:
        if not input.text:
            raise InvalidInputError(message="there is no text")
        self.heartbeat(input.text)
        return Count(words=len(await self.run_in_thread(input.text.split)))

    async def run(self, input: Text) -> Count:
        return await self.count(input)


app = App(
    activities=get_all_task_activities(),
    data_converter=create_data_converter_for_app(Counter),
    activity_interceptors=[LogInterceptor(), MetricsInterceptor(), TraceInterceptor(), OutputInterceptor()],
)
