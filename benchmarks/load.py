"""Bounded load, from h2load. One reply is compared whole first; then every one by status and length."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

import grpc

from app_protos.gateway_pb2 import BYTES, CallRequest, CallResponse


class Target(NamedTuple):
    url: str
    options: list[str]
    body: bytes | None  # None makes it a GET
    reply_bytes: int


class Outcome(NamedTuple):
    rate: float
    seconds: float
    latencies: list[float]  # in microseconds, sorted


def fetch(port: int, method: str, path: str, body: bytes = b"", app: str = "app0") -> bytes | None:
    """On a new connection. None for any status but 200."""
    with (
        contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection,
        contextlib.suppress(HTTPException),
    ):
        connection.request(method, path, body, {"app": app, "content-type": "application/json"})
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    return None


def check(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong reply: {what}")


def http_target(port: int, path: str, body: bytes, reply: bytes, app: str = "app0") -> Target:
    check(fetch(port, "POST", path, body, app) == reply, path)
    options = ["--h1", "-H", "content-type: application/json", "-H", f"app: {app}"]
    return Target(f"http://127.0.0.1:{port}{path}", options, body, len(reply))


@contextlib.contextmanager
def certificate() -> Iterator[Path]:
    """One file with a self-signed certificate for 127.0.0.1, and its key."""
    with tempfile.TemporaryDirectory() as folder:
        command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -days 1 -subj /CN=benchmark"
        made = subprocess.run(
            [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], capture_output=True, check=True
        )
        (pem := Path(folder, "both.pem")).write_bytes(made.stdout)
        yield pem


def grpc_target(
    port: int, handler: str, payload: bytes, items: int = 0, app: str = "app0", pem: Path | None = None
) -> Target:
    """An echo; or, with `items`, a stream of so many. With `pem`, over TLS."""
    request = CallRequest(app=app, handler=handler, payload=payload).SerializeToString()
    reply = CallResponse(payload=b"x" * 100 if items else payload, encoding=BYTES).SerializeToString()
    path = f"/app_supervisor.v1.Gateway/{'Stream' if items else 'Call'}"
    address, unlimited = f"127.0.0.1:{port}", [("grpc.max_receive_message_length", -1)]
    with (
        grpc.secure_channel(address, grpc.ssl_channel_credentials(pem.read_bytes()), unlimited)
        if pem
        else grpc.insecure_channel(address, unlimited)
    ) as channel:
        method: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(path)
        replies = method(request, metadata=(("app", app),))
        check(list(replies) == [reply] * (items or 1), handler)
    options = ["-H", "content-type: application/grpc", "-H", "te: trailers", "-H", f"app: {app}"]
    framed = b"\0" + len(request).to_bytes(4) + request
    url = f"{'https' if pem else 'http'}://{address}{path}"
    return Target(url, options, framed, (5 + len(reply)) * (items or 1))


@contextlib.contextmanager
def started(target: Target, in_flight: int, *options: str) -> Iterator[subprocess.Popen[str]]:
    """HTTP/1.1 takes a connection for each call in flight, and gRPC one for every 64."""
    connections = in_flight if "--h1" in target.options else -(-in_flight // 64)
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(target.body or b"")
        command = ["h2load", f"-c{connections}", f"-m{in_flight // connections}", *options]
        command += ["-d", body.name] if target.body is not None else []
        with subprocess.Popen(
            [*command, *target.options, target.url], stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def run(targets: Sequence[Target], calls: int, in_flight: int, *options: str) -> Outcome:
    """The calls, and those in flight, are split evenly between the targets."""
    each, spans = calls // len(targets), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [
            stack.enter_context(
                started(
                    target, in_flight // len(targets), f"-n{each}", f"--log-file={folder}/{number}", *options
                )
            )
            for number, target in enumerate(targets)
        ]
        for target, process in zip(targets, processes, strict=True):
            report = process.communicate(timeout=600)[0]
            # A gRPC error has the status 200 too, but no data.
            check(f"status codes: {each} 2xx" in report, report)
            check(re.search(rf"\({each * target.reply_bytes}\) data", report), report)
        for path in folder.iterdir():
            spans += [(int(line[0]), int(line[2])) for line in map(str.split, path.read_text().splitlines())]
    seconds = (max(start + length for start, length in spans) - min(spans)[0]) / 1e6
    return Outcome(len(spans) / seconds, seconds, sorted(length for _, length in spans))
