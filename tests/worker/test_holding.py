"""What a function's bytecode says of a frame that stands at the line `here()`."""

import inspect

import pytest

from app_worker.runtime.diagnostics.holding import OwnNames, may_hold_connection, may_hold_lock

NAMES = OwnNames(frozenset({"Gate", "session", "resume"}), frozenset({"release", "resume"}))


async def in_a_lock(lock, here):
    async with lock:
        await here()


def in_a_tenants_lock(locks, here):
    with locks.get("a"):
        here()


async def in_a_client(httpx, here):
    async with httpx.AsyncClient(timeout=5):
        while True:
            try:
                await here()
            except OSError:
                continue


async def in_a_client_in_a_lock(httpx, lock, here):
    async with lock, httpx.AsyncClient():
        await here()


def in_a_lock_in_a_file(lock, here):
    with open("log"), lock:
        here()


def in_a_file_after_a_lock(lock, here):
    with open("log"):
        with lock:
            pass
        here()


def in_a_class_of_its_own(app, here):
    with app.Gate():
        here()


def in_a_stack(contextlib, here):
    with contextlib.ExitStack():
        here()


def before_a_lock(lock, here):
    here()
    lock.acquire()
    lock.release()


def before_a_release(lock, here):
    lock.acquire()
    here()
    lock.release()


def before_a_helper(resume, here):
    here()
    resume()


def before_a_close(connection, here):
    here()
    connection.close()


@pytest.mark.parametrize(
    ("function", "lock", "connection"),
    [
        (in_a_lock, True, True),
        (in_a_tenants_lock, True, True),
        (in_a_client, False, True),
        (in_a_client_in_a_lock, True, True),
        (in_a_lock_in_a_file, True, True),
        (in_a_file_after_a_lock, False, True),
        (in_a_class_of_its_own, True, True),
        (in_a_stack, True, True),
        (before_a_lock, False, False),
        (before_a_release, True, True),
        (before_a_helper, True, False),
        (before_a_close, False, True),
    ],
)
def test_what_a_frame_may_hold(function, lock, connection):
    lines, first = inspect.getsourcelines(function)
    at = function.__code__, first + next(at for at, text in enumerate(lines) if "here()" in text)
    assert (may_hold_lock(*at, NAMES), may_hold_connection(*at)) == (lock, connection)
