"""WSGI apps and gRPC servicers, beside the servers that they were written for."""

import contextlib
import sys
from collections.abc import Iterator

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from benchmarks import stacks
from benchmarks.apps.servicer import SERVICE
from benchmarks.calls import MIB, SMALL, rate
from benchmarks.load import Target, check, http_target
from benchmarks.results import Row, compare
from benchmarks.stacks import BIN, Stack

SITE = "benchmarks.apps.site:app"


@contextlib.contextmanager
def haproxy_gunicorn() -> Iterator[Stack]:
    with stacks.empty() as stack:
        path, env = stack.folder / "app0", {"HOME": str(stack.folder)}
        # By default it closes an idle connection after 2 s, which can be just as HAProxy reuses it.
        options = ["--threads", 8, "--keep-alive", 300]
        stack.start(BIN / "gunicorn", "--bind", f"unix:{path}", *options, SITE, env=env)
        stacks.haproxy(stack, stack.http, [path], "")
        yield stack


@contextlib.contextmanager
def haproxy_uwsgi() -> Iterator[Stack]:
    with stacks.empty() as stack:
        path = stack.folder / "app0"
        options = ["--module", SITE, "--home", sys.prefix, "--threads", 8, "--disable-logging"]
        options += ["--add-header", "Connection: close"]  # it closes after each reply, but does not say so
        stack.start(BIN / "uwsgi", "--http-socket", path, *options)
        stacks.haproxy(stack, stack.http, [path], "")
        yield stack


@contextlib.contextmanager
def granian() -> Iterator[Stack]:
    with stacks.empty() as stack:
        stack.start(
            BIN / "granian", "--interface", "wsgi", "--port", stack.http, "--blocking-threads", 8, SITE
        )
        stack.wait_for(lambda: stacks.listens(stack.http))
        yield stack


@contextlib.contextmanager
def haproxy_grpcio(kind: str) -> Iterator[Stack]:
    with stacks.empty() as stack:
        path = stack.folder / "app0"
        stack.start(sys.executable, "-m", "benchmarks.apps.servicer", f"unix:{path}", kind)
        stacks.haproxy(stack, stack.grpc, [path], "proto h2")
        yield stack


def wsgi() -> Iterator[Row]:
    """Each has one process with 8 threads. Ours is routed by its host, so that none has a prefix."""
    small = ("a small route", "/hello", b"{}", b"hello", 64)
    large = ("1 MiB each way", "/echo", b"x" * MIB, b"x" * MIB, 4)
    download = ("a stream of 200 MiB", "/download/200", b"{}", b"x" * 200 * MIB, 1)
    with stacks.supervisor("site", settings='hosts = ["127.0.0.1"]') as front:
        for start, name, cases in (
            (haproxy_gunicorn, "HAProxy, gunicorn gthread", [(small, 2), (large, 0.95), (download, 0)]),
            (haproxy_uwsgi, "HAProxy, uWSGI", [(small, 0)]),
            (granian, "Granian", [(small, 1)]),
        ):
            with start() as peer:
                for (work, path, body, reply, in_flight), target in cases:
                    ours, theirs = (
                        rate([http_target(at.http, path, body, reply)], in_flight) for at in (front, peer)
                    )
                    work = f"A Flask app, {work}, {in_flight} in flight"
                    yield compare(work, "calls/s", ours, theirs, name, target, repeats=3)


def echo_target(port: int, kind: str) -> Target:
    message, path = BytesValue(value=SMALL).SerializeToString(), f"/{SERVICE}/{kind}"
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
        check(method(message) == message, path)
    framed = b"\0" + len(message).to_bytes(4) + message
    options = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    return Target(f"http://127.0.0.1:{port}{path}", options, framed, len(framed))


def servicers() -> Iterator[Row]:
    with stacks.supervisor("servicer") as front:
        for kind, work, name in (
            ("plain", "A plain gRPC servicer", "HAProxy, grpcio's threaded server"),
            ("aio", "A grpc.aio servicer", "HAProxy, grpc.aio"),
        ):
            with haproxy_grpcio(kind) as peer:
                ours, theirs = (rate([echo_target(at.grpc, kind)]) for at in (front, peer))
                yield compare(f"{work}, 64 in flight", "calls/s", ours, theirs, name, 3, repeats=3)
