"""A `command` beside the same program under supervisord: a restart after a crash, and memory."""

import contextlib
import json
import shlex
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks import stacks
from benchmarks.recovery import after_a_crash
from benchmarks.results import Row, compare

_MANY = 50


def _program(stack: stacks.Stack, number: int) -> list[str]:
    return ["sh", "-c", f"echo $$ > {stack.folder}/app{number}; exec sleep 600"]


def _wait_for_all(stack: stacks.Stack, count: int) -> None:
    stack.wait_for(lambda: all((stack.folder / f"app{number}").exists() for number in range(count)))


@contextlib.contextmanager
def _ours(count: int) -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        tables = [f"[apps.app{one}]\ncommand = {json.dumps(_program(stack, one))}" for one in range(count)]
        stacks.serve(stack, "", "", tables)
        _wait_for_all(stack, count)
        yield stack


@contextlib.contextmanager
def _supervisord(count: int) -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        lines = ["[supervisord]", "nodaemon=true", f"childlogdir={stack.folder}"]
        lines += [f"logfile={stack.folder}/supervisord.log", f"pidfile={stack.folder}/pid"]
        for number in range(count):
            lines += [f"[program:app{number}]", f"command={shlex.join(_program(stack, number))}"]
            lines += ["autorestart=true"]
        (stack.folder / "supervisord.conf").write_text("\n".join(lines))
        stack.start(stacks.BIN / "supervisord", "-c", stack.folder / "supervisord.conf")
        _wait_for_all(stack, count)
        yield stack


def _own_memory(stack: stacks.Stack) -> int:
    """Bytes of all but the programs themselves."""
    time.sleep(2)
    own: list[psutil.Process] = [process for process in stack.family() if process.name() != "sleep"]
    return sum(process.memory_full_info().pss for process in own)


def _cost(keeper: Callable[[int], contextlib.AbstractContextManager[stacks.Stack]]) -> Callable[[], float]:
    def measure() -> float:
        with keeper(1) as stack:
            one = _own_memory(stack)
        with keeper(1 + _MANY) as stack:
            return (_own_memory(stack) - one) / _MANY / 1000

    return measure


def programs() -> Iterator[Row]:
    with _ours(1) as front, _supervisord(1) as peer:
        ours, theirs = (after_a_crash((stack.folder / "app0").read_bytes) for stack in (front, peer))
        yield compare("A command's crash to its next start", "ms", ours, theirs, "supervisord", 2)
    work = "Memory for each command, beyond its own"
    row = compare(work, "kB", _cost(_ours), _cost(_supervisord), "supervisord", repeats=3)
    yield row
    yield row._replace(peer=[1000], peer_name="a limit of 1 MB", target=1)
