"""A sleep in a `while` loop is how a long poll waits. Any other sleep is time lost."""

import asyncio
import inspect
import time

import pytest

from app_worker.runtime.slow_calls.spots import _is_in_while_loop


def until_done(done):
    while not done():
        time.sleep(1)


async def for_ever(done):
    while True:
        try:
            if done():
                return
        except OSError:
            done = bool
        await asyncio.sleep(1)


async def once(lock):
    async with lock:
        await asyncio.sleep(1)


def for_each(items):
    for item in items:
        if item:
            time.sleep(1)


async def after_a_loop(items):
    while items:
        items.pop()
    await asyncio.sleep(1)


@pytest.mark.parametrize("function", [until_done, for_ever, once, for_each, after_a_loop])
def test_only_a_while_loop_counts(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = (first + at for at, text in enumerate(lines) if "sleep" in text)
    assert _is_in_while_loop(function.__code__, line) == (function in (until_done, for_ever))
