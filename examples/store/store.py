"""A FastAPI app that knows nothing of the supervisor, with a bug that hangs it while it looks healthy."""

import threading

from fastapi import FastAPI

api = FastAPI()
lock, counts = threading.Lock(), {"kettle": 3}


@api.get("/stock/{item}")
def stock(item: str) -> int:
    lock.acquire()
    count = counts[item]  # an unknown item raises, and the lock is never released
    lock.release()
    return count
