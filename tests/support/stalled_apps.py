"""Call the app `stalling`, and see what became of its workers."""

import contextlib
import itertools
import threading

import httpx

from app_supervisor import CallError
from harness import background, eventually


def ask(s, how, wait, seconds=0):
    """The pid that answered, or why none did."""
    try:
        if path := how if how.startswith("/") else {"route": "/orders/7", "download": "/export"}.get(how):
            response = s.http.get(f"/one{path}", timeout=wait)
            return response.json() if response.is_success else response.json()["reason"]
        return s.call("one", how, seconds, timeout=wait)
    except httpx.TimeoutException:
        return "deadline_exceeded"
    except CallError as error:
        return error.reason


def make_known_as_quick(s, how):
    """Three answers, since the slowest of so many is left out of a record. The first is often slow."""
    for _ in range(3):
        ask(s, how, 10)


@contextlib.contextmanager
def traffic(s, how, wait, every=0.1, seconds=0):
    """Callers who come whatever befell those before them. Yields their answers, as they come.

    `how` is what they all ask, or an iterator of what each one does.
    """
    answers, stop = [], threading.Event()
    hows = itertools.repeat(how) if isinstance(how, str) else how

    def arrive():
        while not stop.wait(every):
            background(lambda how: answers.append(ask(s, how, wait, seconds)), next(hows))

    arriving = background(arrive)
    try:
        yield answers
    finally:
        stop.set()
        arriving.result()


def pids(s):
    return [worker["pid"] for worker in s.app("one")["workers"]]


def kept_its_worker(s, pid):
    eventually(lambda: pids(s) == [pid] and not s.app("one")["problem"])
    assert (s.app("one")["restarts"], s.incidents()) == (0, [])
