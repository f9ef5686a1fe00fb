"""Real programs as commands: Celery and RQ on Redis, and an aiohttp server."""

import contextlib
import json
import os
import socket

import pytest
import rq
from celery import Celery
from redis import Redis

from harness import APPS, alive, background, eventually, free_port, http_client
from programs import OWN_APPS, listens, server

# Each one's command, and what it logs once it has been asked to stop.
WORKERS = {
    "celery": (
        ["celery", "-A", "queued_tasks:celery", "worker", "-c", "1", "--without-mingle"],
        "Warm shutdown",
    ),
    "rq": (["sh", "-c", "exec rq worker --url $REDIS_URL"], "warm shut down"),
}


def table(words, settings=""):
    return f'[apps.one]\ncommand = {json.dumps(words)}\nenv = {{ PYTHONPATH = "{APPS}" }}\n{settings}'


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    with server(
        "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path, port=port
    ):
        yield f"redis://127.0.0.1:{port}"


def enqueue(kind, url, name):
    if kind == "rq":
        with Redis.from_url(url) as redis:
            rq.Queue(connection=redis).enqueue("queued_tasks.work", name)
    else:
        with Celery(broker=url) as celery:
            celery.send_task("work", [name])


@pytest.mark.parametrize("kind", WORKERS)
def test_a_restart_and_an_upgrade_in_mid_task_lose_none_and_repeat_none(serve, redis_url, kind):
    words, stopping = WORKERS[kind]
    s = serve(table(words), directory=OWN_APPS, env={"REDIS_URL": redis_url})
    done = []
    for count, change in enumerate([lambda: s.restart("one"), s.upgrade], 1):
        pid, running, waiting = s.app("one")["pid"], f"running{count}", f"waiting{count}"
        s.open_gate(waiting)
        for name in (running, waiting):
            enqueue(kind, redis_url, name)
        s.noted(running)
        changed = background(change)
        eventually(lambda: s.log().count(stopping) >= count)  # noqa: B023
        assert alive(pid)
        assert s.notes("began") == [*done, running], "another copy took a task while the first still ran"
        s.open_gate(running)
        changed.result()
        # RQ can hang as it unsubscribes, while its pubsub thread is in a read that lasts up to 60 s.
        eventually(lambda: not alive(pid), timeout=100)  # noqa: B023
        done += [running, waiting]
        assert s.noted("ended", len(done)) == done
        assert s.replaced("one", pid) and not alive(pid)
    assert (s.notes("began"), s.incidents()) == (done, [])


def test_an_aiohttp_server_drains_hands_over_its_port_and_is_replaced_when_it_hangs(serve):
    port = free_port()
    health = f'health = "http://127.0.0.1:{port}/"\nhealth_interval = 0.2'
    s = serve(table(["python", "aiohttp_server.py", str(port)], health), directory=OWN_APPS)
    with http_client(f"127.0.0.1:{port}") as client:
        slow = background(client.get, "/?gate=slow")
        first = int(s.noted("slow")[0])
        restart = background(s.restart, "one")
        eventually(lambda: not listens(port))
        s.open_gate("slow")
        assert slow.result().json() == first
        second = restart.result()["pid"]
        assert client.get("/").json() == second != first
        with contextlib.closing(socket.create_connection(("127.0.0.1", port))) as blocker:
            blocker.sendall(b"GET /block HTTP/1.1\r\nHost: localhost\r\n\r\n")
            summary = s.incident("one")["summary"]
        assert "gave no answer" in summary
        assert os.geteuid() or summary.endswith("block_the_loop")
        assert s.replaced("one", second)["pid"] == client.get("/").json()
