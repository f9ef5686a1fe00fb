"""A Flask site and a bare WSGI app that never heard of the supervisor."""

import asyncio
import atexit
import contextvars
import gzip
import hashlib
import io
import os
import signal
import sqlite3
import sys
import threading
import time
from wsgiref.validate import validator

from flask import Flask, Response, g, jsonify, redirect, request, send_file, url_for
from scratch import note, path, wait_at

site = Flask(__name__)
site.app_context().push()  # as many do, to set up a database
g.imported = True
kept = contextvars.ContextVar("kept", default=0)


@site.get("/context")
def context():
    kept.set(kept.get() + 1)
    return jsonify(imported="imported" in g, kept=kept.get())


@site.route("/environ/<path:rest>", methods=["GET", "POST", "PUT"])
def environ(rest):
    varies = ("HTTP_HOST", "SERVER_PORT", "REMOTE_PORT", "SERVER_SOFTWARE", "wsgi.multiprocess")
    kinds = (str, bool, tuple)
    shown = {k: v for k, v in request.environ.items() if isinstance(v, kinds) and k not in varies}
    return jsonify(environ=shown, rest=rest, url=url_for("pid"), body=request.get_data().hex())


@site.get("/pid")
def pid():
    return str(os.getpid())


@site.get("/status/<int:code>")
def status(code):
    return "a body", code


@site.get("/cookies")
def cookies():
    response = redirect(url_for("pid"))
    response.set_cookie("a", "1")
    response.set_cookie("b", "é")
    return response


@site.get("/file")
def file():
    return send_file(io.BytesIO(bytes(range(256)) * 12_000), "application/octet-stream", conditional=True)


@site.get("/broken")
def broken():
    raise ZeroDivisionError


@site.post("/digest")
def digest():
    total = hashlib.sha256()
    while piece := request.stream.read(1000):
        total.update(piece)
    note(request.args.get("note", "digest"), f"{request.content_length} {total.hexdigest()}")
    return total.hexdigest()


@site.post("/form")
def form():
    return jsonify(note=request.form["note"], size=len(request.files["file"].read()))


@site.get("/wait/<gate>")
def wait(gate):
    wait_at(gate)
    return str(os.getpid())


@site.get("/drip/<gate>")
def drip(gate):
    def lines():
        yield "first\n"
        wait_at(gate)
        yield "second\n"

    response = Response(lines())
    response.call_on_close(lambda: note(f"{gate}.closed"))
    return response


@site.get("/flood/<name>")
def flood(name):
    def pieces():
        thread = threading.get_ident()
        try:
            while thread == threading.get_ident():
                note(name)
                yield bytes(1 << 20)
        finally:
            note(f"{name}.closed")

    return Response(pieces())


@site.get("/export/<name>")
def export(name):
    def rows():
        for number in range(3000):
            yield b"%04d" % number * 1000
        note(name)

    return Response(rows())


@site.get("/tail/<name>")
def tail(name):
    def no_news():
        try:
            while True:
                yield ""
                time.sleep(0.02)
        finally:
            note(name)

    return Response(no_news())


@site.get("/disk/<name>")
def disk(name):
    if "unzipped" in request.args:
        return send_file(gzip.open(path(name)), "text/plain")
    return send_file(path(name))


database = sqlite3.connect(":memory:")


@site.get("/main-thread")
def main_thread():
    atexit.register(lambda: note("exited", database.execute("select 8").fetchone()[0]))
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(100)
    except ZeroDivisionError:
        slept = asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "slept"))
        return [database.execute("select 7").fetchone()[0], slept, "imported" in g]


if os.environ.get("KEEPS_LOOP"):
    loop = asyncio.get_event_loop()
    site.get("/loop")(lambda: loop.run_until_complete(asyncio.sleep(0, "awaited")))


@site.get("/slow-close/<gate>")
def slow_close(gate):
    response = Response("done")
    response.call_on_close(lambda: (wait_at(gate), note(f"{gate}.closed")))
    return response


checked = validator(site)


class Body:
    def __init__(self, name, *chunks):
        self.name, self.chunks = name, chunks

    def __iter__(self):
        for chunk in self.chunks:
            yield chunk() if callable(chunk) else chunk

    def close(self):
        note(f"{self.name}.closed")


def bare(environ, start_response):
    """The corners of PEP 3333 that frameworks don't visit."""
    case, text = environ["PATH_INFO"][1:], [("Content-Type", "text/plain")]

    def recover():
        try:
            raise LookupError
        except LookupError:
            start_response("503 Later", text, sys.exc_info())
        return b"sorry"

    match case:
        case "write":
            write = start_response("200 OK", text)
            write(b"written, ")
            return [b"then ", b"", b"returned"]
        case "late-start":
            return Body(case, lambda: start_response("201 Created", text) and b"", b"late")
        case "too-long":
            start_response("200 OK", [*text, ("Content-Length", "3")])
            return Body(case, b"ab", b"cd", b"ef")
        case "hop-by-hop":
            start_response("200 OK", [*text, ("Keep-Alive", "1"), ("Date", "never"), ("X-Pad", " é ")])
            return []
        case "lines":
            start_response("200 OK", text)
            body = environ["wsgi.input"]
            return [repr([body.readline(), body.readline(2), len(body.readlines()), body.read(1)]).encode()]
        case "split-header":
            start_response("200 OK", [("X-A", "1\r\nX-B: 2")])
            return []
        case "no-start":
            return Body(case, b"body")
    start_response("200 OK", text)
    chunks = {
        "recovers": [recover],
        "recovers-late": [b"begun", recover],
        "fails": [lambda: 1 / 0],
        "text": ["not bytes"],
    }
    return Body(case, *chunks[case])


def wrapped(*args):
    return site(*args)


def create_app(config=None, testing=False):
    return site
