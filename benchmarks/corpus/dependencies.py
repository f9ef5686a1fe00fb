"""What the cases depend on, all on loopback: PostgreSQL, an HTTP server, and a network that can fail."""

import asyncio
import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import psutil
import psycopg

_Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[Any, Any, None]]


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server may bind, and that the system gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Postgres:
    def __init__(self, folder: str, port: int) -> None:
        self.port = port
        found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        self._programs = Path(found).resolve().parent
        self._folder = folder
        if self._launch("initdb", "-N", "-Atrust", "-Upostgres", "data").wait():
            raise RuntimeError("initdb failed")

    def _launch(self, program: str, *arguments: str) -> psutil.Popen:
        command = [str(self._programs / program), *arguments]
        if os.getuid() == 0:  # which it refuses. Popen's `user` would fork, and grpcio can abort that child.
            shutil.chown(self._folder, "nobody")
            command = ["setpriv", "--reuid=nobody", *command]
        return psutil.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def start(self) -> None:
        settings = ["max_connections=1000", "shared_buffers=16MB", "fsync=off", "unix_socket_directories="]
        settings += ["listen_addresses=127.0.0.1", f"port={self.port}", "client_connection_check_interval=1s"]
        self._process = self._launch("postgres", "-Ddata", *(f"-c{setting}" for setting in settings))
        while subprocess.run([self._programs / "pg_isready", "-qh127.0.0.1", f"-p{self.port}"]).returncode:
            if self._process.poll() is not None:
                raise RuntimeError("PostgreSQL did not start")
            time.sleep(0.05)

    def end(self, how: signal.Signals) -> None:
        self._process.send_signal(how)
        self._process.wait()

    def url(self, port: int = 0) -> str:
        return f"postgresql://postgres@127.0.0.1:{port or self.port}/postgres"

    def run(self, statement: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.url()) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def locked(self, table: str) -> Iterator[None]:
        with psycopg.connect(self.url()) as connection:
            connection.execute(f"lock table {table}".encode())
            yield

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._process.suspend()
        self._signal_children(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_children(signal.SIGCONT)
            self._process.resume()

    @contextlib.contextmanager
    def shut_down(self) -> Iterator[None]:
        self.end(signal.SIGINT)
        try:
            yield
        finally:
            self.start()

    def _signal_children(self, number: int) -> None:
        for child in self._process.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)


@contextlib.contextmanager
def postgres() -> Iterator[Postgres]:
    """A new, empty server."""
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        database = Postgres(folder, port)
        database.start()
        try:
            yield database
        finally:
            database.end(signal.SIGQUIT)


class Network:
    """One case's way to its dependencies."""

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._open.set()
        self._connections: dict[asyncio.StreamWriter, bool] = {}  # whether each is dropped

    def drop(self) -> None:
        """Pass nothing more on today's connections, and close none. New ones work."""
        self._connections = dict.fromkeys(self._connections, True)

    @contextlib.contextmanager
    def silent(self) -> Iterator[None]:
        """Hold back what any connection sends."""
        self._open.clear()
        yield
        self._open.set()

    async def _passes(self, client: asyncio.StreamWriter) -> bool:
        await self._open.wait()
        return not self._connections.get(client)

    def proxy(self, port: int) -> contextlib.AbstractAsyncContextManager[int]:
        async def serve(reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
            async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
                with contextlib.closing(sink), contextlib.suppress(OSError):
                    while data := await source.read(1 << 16):
                        if await self._passes(client):
                            sink.write(data)

            replies, server = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, server), copy(replies, client))

        return self._listen(serve)

    def http_server(self) -> contextlib.AbstractAsyncContextManager[int]:
        async def serve(reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
            while await reader.readuntil(b"\r\n\r\n"):
                if await self._passes(client):
                    client.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")

        return self._listen(serve)

    @contextlib.asynccontextmanager
    async def _listen(self, serve: _Serve) -> AsyncIterator[int]:
        async def accept(reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
            self._connections[client] = False
            with contextlib.closing(client), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                await serve(reader, client)
            del self._connections[client]

        with contextlib.closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
            yield server.sockets[0].getsockname()[1]
