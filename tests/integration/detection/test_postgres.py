"""What a table lock in PostgreSQL does to a Django app's calls and connections."""

import os
import re
import socket
import sys

import pytest

from benchmarks.corpus.dependencies import postgres
from benchmarks.corpus.hangs import servers
from harness import ROOT, eventually
from programs import sh

WAITING = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'"


@pytest.fixture(scope="module")
def database():
    with postgres() as database:
        database.run("create table orders (id int)")
        yield database


@pytest.fixture(scope="module", params=["asgiref", "asgiref==3.11.*"])
def asgiref(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("asgiref")
    sh(sys.executable, "-m", "pip", "install", "-q", "--target", folder, request.param)
    return folder


def django(serve, database, settings, asgiref=""):
    env = {"CASE": "DjangoTableLock", "CASE_HOST": "django", "CASE_DATABASE": database.url()}
    env |= {"CASE_TABLE": "orders", "CASE_UPSTREAM": 0, "CASE_HANG_TIMEOUT": 0, "PYTHONPATH": asgiref}
    env |= {"CASE_STARTS": os.devnull}
    lines = "\n".join(f'env.{name} = "{value}"' for name, value in env.items())
    return serve(
        f'[apps.one]\napp = "{servers.APP}"\nhang_timeout = 300\n{settings}\n{lines}', directory=ROOT
    )


def test_django_views_that_time_out_keep_their_places_and_leave_the_loop_free(serve, database, asgiref):
    s = django(serve, database, "max_calls = 4\ntimeout = 1", asgiref)
    pid = eventually(lambda: (reply := s.http.post("/one/work")).is_success and reply.text)
    with database.locked("orders"):
        assert [s.http.post("/one/work").status_code for _ in range(3)] == [504] * 3
        assert s.http.post("/one/pid").text == pid
        assert s.http.post("/one/work").status_code == 504
        assert {s.http.post("/one/work").json()["reason"] for _ in range(5)} == {"overloaded"}
        assert database.run(WAITING) == [(4,)]
        eventually(lambda: s.app("one")["stranded"] == 4)
        assert re.search(r"stranded in databases\.py:\d+ work", s.json("stacks", "one")["summary"])
    eventually(lambda: s.http.post("/one/work").text == pid)
    eventually(
        lambda: (
            database.run(
                "select count(*) from pg_stat_activity where usename = 'postgres' and datname is not null"
            )
            == [(1,)]
        )
    )
    assert "Traceback" not in s.log()


def test_client_connection_check_interval_ends_a_killed_workers_queries(serve, database):
    s = django(serve, database, "")
    host, port = s.listeners["http"].split(":")
    with database.locked("orders"), socket.create_connection((host, int(port))) as client:
        client.sendall(b"POST /one/work HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n\r\n")
        eventually(lambda: database.run(WAITING) == [(1,)])
        s.restart("one", force=True)
        eventually(lambda: database.run(WAITING) == [(0,)])
