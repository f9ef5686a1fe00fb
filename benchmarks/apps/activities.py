"""A Temporal activity, for the supervisor. Run as a module, it is served by the SDK's own worker."""

import sys

import uvloop
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from app_worker import App


@activity.defn
async def echo(request: bytes) -> bytes:
    return request


app = App(activities=[echo])


async def main(address: str, queue: str) -> None:
    await Worker(await Client.connect(address), task_queue=queue, activities=[echo]).run()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
