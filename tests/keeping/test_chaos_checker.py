"""Proof that a chaos run would see a broken guarantee."""

import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from chaos import Told, check
from chaos_clients import body, digest, fetch
from chaos_deploys import check_releases
from chaos_programs import Note, check_programs
from harness import background
from on_the_wire import read_until


@pytest.mark.parametrize(
    ("told", "pids", "problem"),
    [
        (Told("a", "plain", [10], ["ok"]), [1], None),
        (Told("a", "again", [10], ["ok"]), [1, 2], None),
        (Told("a", "plain", [10], ["ok"]), [1, 2], "was repeated"),
        (Told("a", "again", [10], ["ok"]), [1, 1], "was repeated"),
        (Told("a", "again", [10], ["ok"]), [1, 2, 3], "was repeated"),
        (Told("a", "plain", [10], ["ok", "ok"]), [1], "did not get exactly one answer"),
        (Told("a", "plain", [], ["internal"]), [1], "got an answer that it never should"),
        (Told("a", "stream", [10, 12], ["ok"]), [1], "got the wrong items"),
        (Told("a", "plain", [10], ["ok"]), [], "succeeded without running"),
        (Told("a", "plain", [], ["overloaded"]), [1], "ran, and was told that it did not"),
        (Told("a", "slowly", [], ["damaged"]), [1], "a short one that looked whole"),
        (Told("calm", "plain", [], ["worker_lost"]), [1], "failed on an app that nobody touched"),
    ],
)
def test_what_callers_were_told_is_compared_with_what_ran(told, pids, problem):
    problems = check({10: told}, {10: pids}, overlaps=[])
    assert any(problem in found for found in problems) if problem else problems == []


@pytest.mark.parametrize(
    ("events", "accepted", "minutes", "problem"),
    [
        (["asked began", "asked finished", "minutely began"], 1, [2], None),
        (["hurt overlapped"], 0, [], "met another copy"),
        (["steady began"], 0, [], "was cut short"),
        (["asked began", "asked finished"], 0, [], "was repeated"),
        ([], 1, [], "never came"),
        (["minutely began", "minutely began"], 0, [2], "was run 2 times"),
        ([], 0, [2], "never came"),
    ],
)
def test_what_programs_did_is_compared_with_what_was_asked(events, accepted, minutes, problem):
    notes = [Note(*event.split(), pid=1, time=121) for event in events]
    problems = check_programs(notes, Counter(accepted=accepted), Counter(), 0, minutes)
    assert any(problem in found for found in problems) if problem else problems == []


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        (["migrating", "migrated", "loaded", "loaded"], None),
        (["migrating", "loaded"], "was loaded unmigrated"),
        (["migrating", "migrated", "migrating"], "were repeated"),
        (["overlapped"], "overlapped another"),
    ],
)
def test_a_release_is_migrated_once_before_it_is_loaded(events, problem):
    problems = check_releases([f"{event} 1-none" for event in events], upgrades=0)
    assert any(problem in found for found in problems) if problem else problems == []


def test_the_app_notes_repeats_and_overlaps(serve):
    s = serve('[apps.a]\napp = "chaotic:app"\nenv = { NAME = "a" }')
    (s.folder / "a.outage").touch()
    # Only the job has the key, so the supervisor lets the two calls overlap.
    calls = [background(s.call, "a", "plain", {"id": 10, "key": "k", "seconds": 0}) for _ in range(2)]
    overlaps = s.noted("overlaps")
    (s.folder / "a.outage").unlink()
    assert [call.result() for call in calls] == [10, 10]
    assert s.notes("executions") == [f"10 {s.app('a')['pid']}"] * 2
    assert check({}, {}, overlaps) == ["call 10 overlapped another on its key"]


@pytest.mark.parametrize(
    ("length", "sent", "outcome"), [(10, 10, "ok"), (10, 9, "cut"), (9, 9, "damaged"), (None, 9, "damaged")]
)
def test_a_client_tells_a_cut_body_from_a_short_one_that_looks_whole(length, sent, outcome):
    dice = SimpleNamespace(choice=lambda options: options[0], randrange=lambda _: 0)  # ask for 10 bytes
    first = digest(b"")
    header = b"Content-Length: %d\r\n" % (len(first) + length) if length else b""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fetching = background(fetch, f"127.0.0.1:{listener.getsockname()[1]}", "a", 10, dice)
        with listener.accept()[0] as connection:
            read_until(connection, b"\r\n\r\n")
            connection.sendall(b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (header, first + body(10)[:sent]))
    assert fetching.result() == outcome
