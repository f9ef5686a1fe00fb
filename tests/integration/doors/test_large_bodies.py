"""Large bodies, which cross shared memory, or go from a file to the socket within the kernel."""

import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import APPS, eventually, http_client
from on_the_wire import dial, read_to_end, responses

sys.path.append(str(APPS))
from flowing import body

EDGES = [32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20]
SIZES = [edge + step for edge in EDGES for step in (-1, 0, 1)] + [100_000, 9_000_001]
NOISE = random.Random(0).randbytes(20_000_000)


@pytest.fixture(scope="module")
def s(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    (folder / "files").mkdir()
    (folder / "files/noise").write_bytes(NOISE)
    apps = f"""
        timeout = 60
        [apps.web]
        app = "bulky:app"
        static = {{ "/static" = "{folder}/files" }}
        [apps.site]
        app = "bulky:wsgi"
        [apps.flow]
        app = "flowing:app"
        """
    return serve_for_module(apps, folder=folder)


def slate_bytes(pid):
    """How much of the slate's file has pages, whichever process wrote them."""
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return max(os.stat(path).st_blocks * 512 for path in paths if "supervisor-slate" in os.readlink(path))


@pytest.mark.parametrize("path", ["/web/", "/web/reused", "/web/echo", "/site/"])
def test_bodies_of_many_sizes_come_back_the_same_when_sent_at_once(s, path):
    def echo(http, number):
        sent = NOISE[number : number + SIZES[number % len(SIZES)]]
        reply = http.post(path, content=sent, headers={"content-type": "application/octet-stream"})
        return reply.status_code, reply.content == sent

    def caller(first):
        with http_client(s.listeners["http"]) as http:  # a shared pool may close another thread's connection
            return {echo(http, number) for number in range(first, 2 * len(SIZES), 12)}

    with ThreadPoolExecutor(12) as callers:
        assert list(callers.map(caller, range(12))) == [{(200, True)}] * 12


def test_readers_that_have_stopped_hold_up_no_other_call_and_lose_nothing(s):
    request = b"GET /flow/?size=12000000 HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    stopped = [dial(s.listeners["http"], request, receive_buffer=65536) for _ in range(6)]
    for client in stopped:
        client.recv(1, socket.MSG_PEEK)  # its reply has begun
    expected = body(12_000_000)
    assert s.http.get("/flow/?size=12000000").content == expected
    for client in stopped:
        with client:
            assert responses(read_to_end(client), "GET")[0][2] == expected


def test_a_worker_killed_in_mid_body_leaves_a_true_start_and_a_visible_cut(s):
    pid = s.app("flow")["pid"]
    with dial(s.listeners["http"], b"GET /flow/?size=-1 HTTP/1.0\r\n\r\n") as client:
        data = bytearray()
        while len(data) < 5_000_000:
            data += client.recv(1 << 20)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            while piece := client.recv(1 << 20):
                data += piece
    received = data.partition(b"\r\n\r\n")[2]
    assert received == body(len(received))
    s.replaced("flow", pid)
    assert s.http.get("/flow/?size=3000000").content == body(3_000_000)
    eventually(lambda: s.app("flow")["buffered_bytes"] == 0)


def test_an_idle_app_gives_its_shared_memory_back(s):
    pid = s.app("web")["pid"]

    def is_in_use():
        assert s.http.post("/web/", content=NOISE[:5_000_000]).status_code == 200
        return slate_bytes(pid) > 1 << 19

    eventually(is_in_use)
    eventually(lambda: slate_bytes(pid) < 1 << 18)


def test_ranges_of_a_large_file_follow_one_another_on_a_connection_and_leave_no_descriptor(s):
    def open_files():
        return [file for file in psutil.Process(s.front.pid).open_files() if file.path.endswith("/noise")]

    ranges = [(0, len(NOISE) - 1), (1, 262_145), (7, 262_151), (3_000_000, 17_000_000)]
    head = "GET /web/static/noise HTTP/1.1\r\nHost: x\r\nRange: bytes={}-{}\r\n\r\n"
    requests = "".join(head.format(*edges) for edges in ranges)
    requests += "HEAD /web/static/noise HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    with dial(s.listeners["http"], requests.encode(), receive_buffer=65536) as client:
        replies = responses(read_to_end(client), *["GET"] * len(ranges), "HEAD")
        port = client.getsockname()[1]
    assert [reply[2] for reply in replies] == [NOISE[first : last + 1] for first, last in ranges] + [b""]
    eventually(lambda: not open_files())
    eventually(lambda: not any(one.raddr and one.raddr[1] == port for one in s.front.net_connections("tcp")))
