"""Cases with network clients."""

import socket
import threading
from typing import Any

from benchmarks.corpus.hangs.case import Case, Row


class SilentSocket(Case):
    """FastAPI `def`: a shared socket goes silent"""

    row = Row.OTHER
    outside = "drop"
    waits_on = "a socket"

    def start(self) -> None:
        self.socket = socket.create_connection(("127.0.0.1", self.upstream_port))

    def work(self) -> Any:
        self.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        self.socket.recv(4096)


class BlockingCallOnLoop(SilentSocket):
    """FastAPI: the same, called from `async def`, so the loop blocks"""

    waits_on = ""

    async def work(self) -> None:
        super().work()


class LockedClient(Case):
    """Django under WSGI: a keep-alive connection behind a lock goes silent"""

    row = Row.OTHER
    host = "django_wsgi"
    outside = "drop"
    waits_on = "a socket"

    def start(self) -> None:
        from http.client import HTTPConnection

        self.lock, self.connection = threading.Lock(), HTTPConnection("127.0.0.1", self.upstream_port)

    def work(self) -> None:
        with self.lock:
            self.connection.request("GET", "/")
            self.connection.getresponse().read()


class RequestsPoolLeak(Case):
    """Flask: streamed `requests` responses are never closed, and the pool blocks"""

    # https://github.com/psf/requests/issues/3461
    row = Row.LEAK
    host = "flask"
    waits_on = "a pool"

    def start(self) -> None:
        import requests.adapters

        self.session = requests.Session()
        self.session.trust_env = False
        self.session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=3, pool_block=True))

    def work(self) -> None:
        self.session.get(self.upstream, timeout=5)  # the timeout does not cover the wait for the pool

    def trip(self) -> None:
        self.leaked = [self.session.get(self.upstream, stream=True) for _ in range(3)]


class _Httpx(Case):
    timeout = 0.0  # in multiples of hang_timeout

    async def start(self) -> None:
        import httpx

        limits = httpx.Limits(max_connections=3)
        timeout = self.timeout * self.hang_timeout or None
        self.client = httpx.AsyncClient(timeout=timeout, limits=limits, trust_env=False, verify=False)

    async def work(self) -> None:
        await self.client.get(self.upstream)


class HttpxPoolLeak(_Httpx):
    """FastAPI: streamed httpx responses are never closed"""

    # https://github.com/encode/httpx/issues/2139
    row = Row.LEAK
    waits_on = "a pool"

    async def trip(self) -> None:
        request = self.client.build_request("GET", self.upstream)
        self.leaked = [await self.client.send(request, stream=True) for _ in range(3)]


class HttpxPoolTimeout(HttpxPoolLeak):
    """FastAPI: the same, and each call fails when httpx's default timeout passes"""

    # https://github.com/encode/httpcore/issues/550
    row = Row.LOST_CALLS
    timeout = 0.5


class AiohttpDropped(Case):
    """FastAPI: aiohttp's one allowed connection goes silent"""

    row = Row.OTHER
    outside = "drop"

    async def start(self) -> None:
        import aiohttp

        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1))

    async def work(self) -> None:
        async with self.session.get(self.upstream) as response:
            await response.read()


class StuckBackgroundTasks(Case):
    """FastAPI `def`: stuck background tasks take all 40 threads"""

    row = Row.OTHER
    stands_in = "send_mail"
    waits_on = "a socket"

    def work(self) -> None:
        pass

    def send_mail(self) -> None:
        import smtplib

        smtplib.SMTP("127.0.0.1", self.upstream_port, "localhost")  # an HTTP server sends no greeting

    def after_trip(self) -> list[Any]:
        return [self.send_mail] * 40


class UpstreamOutage(_Httpx):
    """FastAPI and httpx: another service stops answering, and comes back"""

    row = None
    outside = "silence"


class UpstreamOutageWithTimeouts(UpstreamOutage):
    """FastAPI: the same, and each call fails when httpx's default timeout passes"""

    timeout = 0.5
    patient = True
