"""How soon a sick app answers again, and what its neighbour notices meanwhile."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from app_supervisor import CallError, Client
from benchmarks import load, stacks
from benchmarks.results import REPEATS, Row, compare

Ask = Callable[[], bytes | None]


def _over_http(stack: stacks.Stack) -> Ask:
    return lambda: load.fetch(stack.http, "POST", "/app0/pid")


def _over_its_socket(stack: stacks.Stack) -> Ask:
    def ask() -> bytes:
        with Client(f"unix:{stack.folder}/app0") as client:
            return bytes(client.call("app0", "pid"))

    return ask


def _pid(ask: Ask, other_than: int = 0) -> int:
    while True:
        with contextlib.suppress(OSError, CallError):
            if (pid := int(ask() or other_than)) != other_than:
                return pid
        time.sleep(0.001)


def after_a_crash(ask: Ask, crash: Ask | None = None) -> Callable[[], float]:
    """The worker is killed while it is idle, unless `crash` makes a call that it dies in."""

    def measure() -> float:
        pid = _pid(ask)
        time.sleep(1.5)  # each supervisor slows down for an app that dies as it starts
        began = time.perf_counter()
        if crash:
            with contextlib.suppress(OSError):
                crash()
        else:
            os.kill(pid, signal.SIGKILL)
        _pid(ask, pid)
        return 1000 * (time.perf_counter() - began)

    return measure


def crash() -> Iterator[Row]:
    with stacks.supervisor(heavy=True) as front:
        ours, work = after_a_crash(_over_http(front)), "Crash to next good reply, heavy imports"
        with stacks.gunicorn(heavy=True) as peer:
            yield compare(work, "ms", ours, after_a_crash(_over_http(peer)), "gunicorn --preload", 2, 9)
        with stacks.supervisord(heavy=True) as peer:
            yield compare(work, "ms", ours, after_a_crash(_over_its_socket(peer)), "supervisord")


@contextlib.contextmanager
def _calling(port: int, handler: str) -> Iterator[None]:
    """Again as soon as each call fails, so that the app is never well for long."""
    done = threading.Event()

    def keep_calling() -> None:
        while not done.is_set():
            with contextlib.suppress(CallError):
                client.call("app1", handler)

    with Client(f"127.0.0.1:{port}") as client:
        (thread := threading.Thread(target=keep_calling)).start()
        yield
        done.set()
        thread.join()


def neighbour() -> Iterator[Row]:
    with stacks.supervisor(apps=2, settings="hang_timeout = 1\nmax_calls = 64") as front:
        healthy = load.grpc_target(front.grpc, "echo", b"x" * 100)
        slow = load.grpc_target(front.grpc, "wait", b"0.5", app="app1")

        def p99() -> float:
            return load.run([healthy], 1000, 1, "--rps=200").latencies[990]

        troubles: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
            "hangs": lambda: _calling(front.grpc, "hang"),
            "crashes in a loop": lambda: _calling(front.grpc, "crash"),
            "is sent 2,000 calls/s, past its cap": lambda: load.started(slow, 128, "-D60", "--rps=1000"),
            "is flooded at full speed": lambda: load.started(slow, 128, "-D60"),
        }
        for name, trouble in troubles.items():
            beside, alone = [], []
            for _ in range(REPEATS):
                alone.append(p99())
                with trouble():
                    beside.append(p99())
                time.sleep(1.5)
            yield Row(f"p99 while a neighbour {name}", "µs", beside, alone, "ours, alone", 1 / 1.5)
