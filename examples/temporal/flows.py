"""A workflow. Temporal's sandbox imports its module anew for each run, so it has one of its own."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow


@dataclass
class Basket:
    item: str
    count: int


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, basket: Basket) -> int:
        total: int = await workflow.execute_activity(
            "price",
            basket,
            start_to_close_timeout=timedelta(seconds=30),
            heartbeat_timeout=timedelta(seconds=5),
        )
        return total
