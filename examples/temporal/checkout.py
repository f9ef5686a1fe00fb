"""An app that hosts an activity, and runs its own workflows in a background task."""

import os

from flows import Basket, Checkout
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from app_worker import App

PRICES = {"tea": 4, "coffee": 5}


@activity.defn
def price(basket: Basket) -> int:
    if basket.item not in PRICES:
        raise ApplicationError(f"we sell no {basket.item}", type="UnknownItem", non_retryable=True)
    return PRICES[basket.item] * basket.count


app = App(activities=[price])


@app.background
async def run_workflows() -> None:
    """Polls for workflow tasks only. The supervisor polls the same queue for activities."""
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    await Worker(client, task_queue="checkout", workflows=[Checkout], no_remote_activities=True).run()
