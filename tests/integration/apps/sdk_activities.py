"""Ordinary Temporal activities. Run as a script, this serves them with the SDK's own worker."""

import asyncio
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

from pydantic import BaseModel
from scratch import await_at, note, wait_at
from temporalio import activity, converter, exceptions, worker
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DefaultFailureConverterWithEncodedAttributes, PayloadCodec

from app_worker import App


class Backwards(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"binary/backwards"}, data=payload.SerializeToString()[::-1])
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(payload.data[::-1])
            if payload.metadata["encoding"] == b"binary/backwards"
            else payload
            for payload in payloads
        ]


class InTheClaim(converter.StorageDriver):
    """External storage that keeps a payload in its own claim, and notes whose it was told it is."""

    def name(self):
        return "in-the-claim"

    async def store(self, context, payloads):
        if "SCRATCH" in os.environ:
            target = context.target
            note(
                "stored",
                [
                    getattr(context, "namespace", "older SDK"),
                    type(target).__name__,
                    target.namespace,
                    target.type,
                    target.id,
                ],
            )
        return [converter.StorageDriverClaim({"hex": one.SerializeToString().hex()}) for one in payloads]

    async def retrieve(self, context, claims):
        return [Payload.FromString(bytes.fromhex(claim.claim_data["hex"])) for claim in claims]


DRIVER = InTheClaim()
STORAGE = converter.ExternalStorage(
    drivers=[DRIVER],
    driver_selector=lambda _, payload: DRIVER if b"store this"[::-1] in payload.data else None,
    payload_size_threshold=0,
)
CONVERTER = dataclasses.replace(
    pydantic_data_converter,
    payload_codec=Backwards(),
    external_storage=STORAGE,
    failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
)


@dataclasses.dataclass
class Item:
    name: str
    price: int


class Order(BaseModel):
    items: list[Item]
    due: date


class Shop:
    def __init__(self, tax):
        self.tax = tax

    @activity.defn(name="shop: add item")
    async def add(self, order: Order, item: Item, days: int) -> Order:
        taxed = Item(item.name, item.price + self.tax)
        return Order(items=[*order.items, taxed], due=order.due + timedelta(days))


@activity.defn
def about() -> dict:
    info = vars(activity.info())
    return {name: repr(value) for name, value in info.items()} | {
        "on_main_thread": threading.current_thread() is threading.main_thread()
    }


@activity.defn
async def fail(kind: str) -> None:
    note(f"failed-{kind}")
    if kind == "plain":
        raise KeyError("missing")
    try:
        raise ValueError("the cause")
    except ValueError as cause:
        raise exceptions.ApplicationError(
            "no such card", {"card": 4}, 5, type="Declined", non_retryable=kind == "final"
        ) from cause


def _resume():
    if details := activity.info().heartbeat_details:
        return list(details)
    activity.heartbeat("old")
    activity.heartbeat({"done": 3}, "注文")
    raise RuntimeError("on purpose")


@activity.defn
async def resume() -> list:
    return _resume()


@activity.defn
def plain_resume() -> list:
    return _resume()


@activity.defn
async def unencodable_heartbeat() -> None:
    activity.heartbeat(object())
    await asyncio.sleep(100)


@activity.defn
async def cancellable(gate: str, outcome: str) -> str:
    note(f"{gate}-began")
    try:
        while True:
            activity.heartbeat()
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        await await_at(gate)
        if outcome == "raise":
            raise
        return f"{activity.is_cancelled()} {activity.cancellation_details().cancel_requested}"


@activity.defn
def plain_cancellable(gate: str, outcome: str) -> str:
    note(f"{gate}-began")
    try:
        while True:
            activity.heartbeat()
            time.sleep(0.05)
    except exceptions.CancelledError:
        wait_at(gate)
        if outcome == "raise":
            raise
        return f"{activity.is_cancelled()} {activity.cancellation_details().cancel_requested}"


@activity.defn
async def silent() -> None:
    await asyncio.sleep(100)


@activity.defn
def hang_once() -> int:
    if activity.info().attempt == 1:
        note("hung")
        threading.Event().wait()
    return activity.info().attempt


@activity.defn
async def elsewhere() -> str:
    handle = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
    elsewhere.task = asyncio.create_task(handle.complete("from elsewhere"))
    activity.raise_complete_async()


@activity.defn
async def until_shutdown() -> str:
    note("until_shutdown")
    await activity.wait_for_worker_shutdown()
    return "told"


@activity.defn
def intercepted(word: str) -> list:
    activity.heartbeat("beat")
    return [word]


@activity.defn(dynamic=True)
async def anything(arguments: Sequence[RawValue]) -> list:
    read = activity.payload_converter().from_payload
    return [activity.info().activity_type, *(read(argument.payload) for argument in arguments)]


@activity.defn
async def stored() -> str:
    activity.heartbeat("store this")
    await await_at("stored-heartbeat")
    return "store this too"


class Wrapping(worker.Interceptor):
    def __init__(self, label):
        self.label = label

    def intercept_activity(self, next):
        label, beats = self.label, []

        class Outbound(worker.ActivityOutboundInterceptor):
            def heartbeat(self, *details):
                beats.extend(details)
                super().heartbeat(*details)

        class Inbound(worker.ActivityInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

            async def execute_activity(self, input):
                if activity.info().activity_type != "intercepted":
                    return await super().execute_activity(input)
                input.args = [f"{input.args[0]} {label}"]
                return [*await super().execute_activity(input), label, *beats, *input.headers]

        return Inbound(next)


ACTIVITIES = [Shop(tax=2).add, about, fail, resume, plain_resume, unencodable_heartbeat, cancellable]
ACTIVITIES += [plain_cancellable, silent, hang_once, elsewhere, until_shutdown, intercepted, anything]
ACTIVITIES += [stored]
INTERCEPTORS = [Wrapping("outer"), Wrapping("inner")]

app = App(activities=ACTIVITIES, data_converter=CONVERTER, activity_interceptors=INTERCEPTORS)
undecorated = App(activities=[_resume])
twice = App(activities=[about, about])


async def main(address, queue):
    await worker.Worker(
        await Client.connect(address, data_converter=CONVERTER),
        task_queue=queue,
        activities=ACTIVITIES,
        interceptors=INTERCEPTORS,
        activity_executor=ThreadPoolExecutor(100),
        max_heartbeat_throttle_interval=timedelta(seconds=1),
    ).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
