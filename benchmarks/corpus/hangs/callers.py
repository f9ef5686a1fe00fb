"""Call a case. Each call has its own connection, and gives the id of the process that answered, or 0."""

import asyncio
import contextlib
import re
from dataclasses import dataclass
from time import monotonic

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException


@dataclass
class Caller:
    port: int
    prefix: str = ""

    async def post(self, path: str, patience: float | None = None, header: str = "") -> int:
        head = f"POST {self.prefix}/{path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n{header}"
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(patience):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                with contextlib.closing(writer):
                    writer.write(f"{head}connection: close\r\n\r\n".encode())
                    reply = (await reader.read()).decode()
            if reply.startswith("HTTP/1.1 200"):
                return _pid_in(reply)
        return 0

    async def chat(self, path: str, patience: float | None) -> int:
        """Send one message over a WebSocket, and wait for one."""
        url = f"ws://127.0.0.1:{self.port}{self.prefix}/{path}"
        with contextlib.suppress(OSError, WebSocketException):
            async with asyncio.timeout(patience), connect(url, proxy=None, close_timeout=0) as socket:
                await socket.send("hello")
                return _pid_in(str(await socket.recv()))
        return 0

    async def until_answered(self, path: str, seconds: float) -> int:
        give_up = monotonic() + seconds
        while not (pid := await self.post(path, give_up - monotonic())) and monotonic() < give_up:
            await asyncio.sleep(0.2)
        return pid


def _pid_in(reply: str) -> int:
    return int(found[1]) if (found := re.search(r"pid=(\d+)", reply)) else 0
