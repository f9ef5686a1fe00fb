"""One task, for Celery and for RQ. It notes when it begins and ends, and waits at a gate between."""

import os

from celery import Celery
from scratch import note, wait_at

celery = Celery("queued_tasks", broker=os.environ["REDIS_URL"])


def work(name):
    note("began", name)
    wait_at(name)
    note("ended", name)


celery.task(name="work")(work)
