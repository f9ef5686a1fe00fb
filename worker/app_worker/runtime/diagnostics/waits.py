"""Name what a stack waits on."""

import functools
import re
from collections.abc import Sequence

from app_protos.report_pb2 import StackFrame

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


def cause_of(frames: Sequence[StackFrame], builtin: str) -> str:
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
