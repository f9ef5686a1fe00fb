"""The corpus of hangs, with a short hang_timeout. Cases run side by side, and each test reads one outcome."""

import asyncio
import math
import re
import socket
import sys

import pytest
from programs import sh

from benchmarks.corpus import servers
from benchmarks.corpus.cases import CASES
from benchmarks.corpus.databases import OwnTransaction
from benchmarks.corpus.dependencies import postgres
from harness import ROOT, eventually

HANG_TIMEOUT, WINDOW = 3, 40
HANGS = {name: case for name, case in CASES.items() if case.hang and case is not OwnTransaction}
OTHERS = {name: case for name, case in CASES.items() if not case.hang}
WAITING = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'"


@pytest.fixture(scope="module")
def run():
    return asyncio.run(
        servers.under_supervisor(list(CASES.values()), HANG_TIMEOUT, WINDOW, gap=1, await_incidents=True)
    )


def incidents(run, name):
    return [incident for incident in run.incidents if incident["app"] == name.lower()]


def names_the_line(sentence, case):
    place = rf"(databases|clients|concurrency)\.py:\d+ {case.stands_in}"
    return re.search(place + f", on {case.waits_on}" * bool(case.waits_on), sentence)


def test_the_corpus_is_broad():
    assert (len(HANGS) >= 20, len(OTHERS) >= 10) == (True, True)


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_gets_a_fresh_worker_and_one_incident_with_the_apps_line(run, name):
    assert run.outcomes[name].recovery < math.inf
    (incident,) = incidents(run, name)
    assert incident["pid"] == run.outcomes[name].first_pid
    assert names_the_line(incident["summary"], CASES[name]), incident["summary"]


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_a_hang_keeps_its_worker(run, name):
    outcome, case = run.outcomes[name], CASES[name]
    assert (outcome.last_pid, incidents(run, name)) == (outcome.first_pid, [])
    if case.outside:
        assert names_the_line(outcome.problem, case), outcome.problem
    elif case.callers == "wait":
        assert all(reply.pid for reply in outcome.replies)


def test_a_lock_that_the_worker_itself_holds_in_the_database_is_reported_as_an_outage(run):
    assert names_the_line(run.outcomes["OwnTransaction"].problem, OwnTransaction)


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
    lines = "\n".join(f'env.{name} = "{value}"' for name, value in env.items())
    return serve(
        f'[apps.one]\napp = "{servers.APP}"\nhang_timeout = 300\n{settings}\n{lines}', directory=ROOT
    )


def test_django_views_that_time_out_keep_their_places_and_leave_the_loop_free(serve, database, asgiref):
    s = django(serve, database, "max_calls = 4\ntimeout = 1", asgiref)
    pid = eventually(lambda: s.http.post("/one/work").text)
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
