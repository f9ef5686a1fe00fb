"""Say in a phrase where calls wait, and on what, from a worker's snapshot."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from app_protos.link_pb2 import Snapshot, Wait
from app_protos.report_pb2 import StackFrame
from app_protos.stack_reading.blame import blame, find_culprit, start_of_job

LOCK, POOL, SOCKET, PIPE, CHILD = "a lock", "a pool", "a socket", "a file or pipe", "a child process"
EVENT, QUEUE, THREAD, FUTURE = "an event", "a queue", "a thread", "a future"
SLEEP, CLIENT = "a sleep", "its client"
DATABASE, DATABASE_SOCKET = "the database", "a socket to the database"
OUTSIDE = (SOCKET, PIPE, DATABASE, DATABASE_SOCKET)

# What a call waits on, by a pattern for "FILE:FUNCTION". The innermost frame that matches decides.
# Some patterns name the worker's own files and functions, so keep them in step with those.
_CAUSES = {
    CLIENT: r"/app_worker/runtime/.*:(asgi_receive|make_room)$",
    CHILD: r"/(base_|_)?subprocess(es)?\.py:|/multiprocessing/(process|pool|popen_\w+)\.py:"
    r"|/app_worker/processes\.py:",
    POOL: r"/sqlalchemy/pool/impl\.py:_do_get$|/psycopg_pool/.*:(wait|getconn)$"
    r"|/(asyncpg|aiomysql|aiopg|asyncmy)/pool\.py:_?acquire(_impl)?$|/redis/.*:get_connection$"
    r"|/urllib3/connectionpool\.py:_get_conn$|/httpcore/.*:wait_for_connection$"
    r"|/aiohttp/connector\.py:_wait_for_available_connection$|/pymongo/.*pool\.py:_get_conn$",
    DATABASE_SOCKET: r"/psycopg/|/asyncpg/(?!pool|compat)|/psycopg2/__init__\.py:connect$"
    r"|/(pymysql|aiomysql|pg8000)/",
    DATABASE: r"/django/db/backends/|/sqlalchemy/engine/(default|create)\.py:",
    SOCKET: r"/(socket|ssl|smtplib|ftplib|imaplib)\.py:|/http/client\.py:|/httpcore/_backends/|/grpc/"
    r"|/urllib3/util/connection\.py:|/aiohttp/(streams|connector|client_reqrep)\.py:|/websockets/"
    r"|/redis/.*:(read_response|_read_from_socket|_connect)$",
    LOCK: r"/logging/__init__\.py:acquire$|importlib\._bootstrap>:acquire$|/filelock/",
}
# General-purpose waits, from which libraries build their own. They count only if no frame matches `_CAUSES`,
# and then the outermost match decides.
_GENERAL = {
    LOCK: r"/(threading|asyncio/locks|anyio/.*|multiprocessing/synchronize)\.py:(acquire|__a?enter__)$",
    EVENT: r"/(threading|asyncio/locks)\.py:wait$",
    QUEUE: r"/(queue|asyncio/queues|multiprocessing/queues)\.py:(get|put|join)$",
    THREAD: r"/threading\.py:join$",
    FUTURE: r"/concurrent/futures/_base\.py:(result|wait|as_completed)$",
    SOCKET: r"/selectors\.py:|/asyncio/streams\.py:|/asyncio/\w+_events\.py:(sock_|create_connection)",
    SLEEP: r"/asyncio/tasks\.py:sleep$",
    # These wait for another part of the same call, whose stack shows the real cause.
    "": r"/asgiref/current_thread_executor\.py:run_until_future$|/anyio/streams/memory\.py:",
}
_BUILTINS = {
    LOCK: r"__enter__|acquire|flock|lockf",
    SOCKET: r"recv\w*|send|sendall|connect|accept|select|poll",
    CHILD: r"waitpid|waitid|system",
    SLEEP: r"sleep",
    PIPE: r"read|readline|readinto|write|flush",
    DATABASE: r"execute\w*|commit|fetch(one|many|all)",
}


class WaitReading(NamedTuple):
    """What one `Wait` shows."""

    wait: Wait
    likelihood: int  # how likely `place` is to be the app's own line, from 0 to 3
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}, on {self.cause}" if self.cause else self.place

    def rank(self) -> tuple[int, bool, bool, int]:
        # Of a call's parts, one that sleeps or listens for the client is seldom what holds it up.
        informative = self.cause not in ("", SLEEP, CLIENT)
        return self.likelihood, informative, self.wait.stack.kind != "cancelled", self.wait.depth


class _Spot(NamedTuple):
    """A place and a cause, by which calls are counted."""

    likelihood: int
    words: str
    cause: str


def where_calls_wait(snapshot: Snapshot, calls: Iterable[int], directory: str) -> str:
    """Where most of the calls with these numbers wait, such as "orders.py:41 list_orders, on a lock".

    Empty if the snapshot knows none of them. `directory` is the app's.
    """
    wanted = set(calls)
    readings = [examine(wait, directory) for wait in snapshot.waits]
    parts: defaultdict[int, list[int]] = defaultdict(list)
    for index, wait in enumerate(snapshot.waits):
        for call in wanted.intersection(wait.calls):
            parts[call].append(index)
    votes: Counter[_Spot] = Counter()
    queues: defaultdict[_Spot, set[str]] = defaultdict(set)
    for indexes, count in Counter(map(tuple, parts.values())).items():
        reading, queue = explain([readings[index] for index in indexes], readings)
        spot = _Spot(reading.likelihood, str(reading), reading.cause)
        votes[spot] += count
        queues[spot].add(queue)
    if not votes:
        return ""
    most, *others = sorted(votes, key=lambda spot: (spot.likelihood, votes[spot]), reverse=True)
    if "" not in queues[most]:
        return f"{most.words}, which fills the pool {min(queues[most])} that they queue for"
    # Many may wait for a lock or a pool that a few hold while they wait for something else.
    holder = next((spot for spot in others if spot.cause in (*OUTSIDE, CHILD)), None)
    if holder and most.cause in (LOCK, POOL):
        return f"{most.words} (and {votes[holder]} in {holder.words})"
    return most.words


def explain(parts: Sequence[WaitReading], everything: Sequence[WaitReading]) -> tuple[WaitReading, str]:
    """Choose the reading that best explains one call, from those for its tasks and threads.

    If the call only queues for a pool, this returns the reading for the threads that fill the pool, and the
    pool's name. Otherwise the name is empty.
    """
    best = max(parts, key=WaitReading.rank)
    queue = next((part.wait.stack.pool for part in parts if part.wait.queued), "")
    if queue and not (_is_running(best.wait) and best.cause):
        holders = [
            found for found in everything if found.wait.stack.pool == queue and _is_running(found.wait)
        ]
        if holders:
            return max(holders, key=lambda found: (found.likelihood, found.wait.stack.count)), queue
        return best._replace(cause=POOL), ""
    if not best.cause:  # the app's line may await a task or thread that runs only a library's code
        inner = [part for part in parts if part.wait.depth > best.wait.depth or _is_running(part.wait)]
        causes = (part.cause for part in inner if part.cause not in ("", CLIENT))
        best = best._replace(cause=next(causes, ""))
    return best, ""


def _is_running(wait: Wait) -> bool:
    return wait.stack.kind in ("thread", "process") and not wait.queued


def examine(wait: Wait, directory: str) -> WaitReading:
    frames = wait.stack.frames[start_of_job([frame.function for frame in wait.stack.frames]) :]
    likelihood, at = find_culprit(frames, directory)
    # Look for the cause from the app's own line inwards, since the frames above that only led to it.
    cause = CHILD if wait.stack.kind == "process" else _cause(frames[at * (likelihood > 1) :], wait.builtin)
    return WaitReading(wait, likelihood, blame(frames, directory), cause)


def _cause(frames: Sequence[StackFrame], builtin: str) -> str:
    """Name what a stack waits on, or return "". `builtin` is the C function that it is in, if any."""
    general = next((cause for cause, names in _BUILTINS.items() if re.fullmatch(names, builtin)), "")
    for frame in reversed(frames):
        cause, general_cause = _causes_in(f"{frame.file}:{frame.function}")
        if cause:
            return cause
        general = general if general_cause is None else general_cause
    return general


@functools.lru_cache(1024)
def _causes_in(where: str) -> tuple[str | None, str | None]:
    """The first of `_CAUSES`, and the first of `_GENERAL`, that "FILE:FUNCTION" matches."""
    cause, general = (
        next((cause for cause, pattern in table.items() if re.search(pattern, where)), None)
        for table in (_CAUSES, _GENERAL)
    )
    return cause, general
