"""Who may reach a web app, which worker its requests go to, and how long they may take."""

import os
import signal
import time

import httpx
import pytest

from harness import background, eventually

APPS = """
[apps.two]
app = "whoami:app"
workers = 2
[apps.sticky]
app = "whoami:app"
workers = 2
affinity = "client"
hang_timeout = "1h"
"""


@pytest.fixture(scope="module")
def s(serve_for_module):
    s = serve_for_module(APPS)
    eventually(lambda: len(serving(s, "two")) == len(serving(s, "sticky")) == 2)
    return s


def serving(s, app):
    return {worker["pid"] for worker in s.app(app)["workers"] if worker["state"] == "serving"}


def ask(s, path, client=None, method="GET"):
    """Send a request on a new connection, through a proxy if there is a `client`."""
    headers = {"X-Forwarded-For": client} if client else {}
    return httpx.request(method, s.http.base_url.join(path), headers=headers, timeout=60, verify=False).json()


@pytest.mark.parametrize("headers", [{"Origin": "http://spa.example"}, {"Host": "shop.example"}])
def test_origin_and_host_are_checked_for_handlers_only(s, headers):
    for method in ("GET", "POST", "OPTIONS"):
        assert s.http.request(method, "/two/page", headers=headers).status_code == 200
    assert s.http.post("/two/pid", headers=headers).status_code == 401
    assert s.http.get("/openapi.json", headers=headers).status_code == 401


def test_a_token_guards_a_web_app_too(serve):
    s = serve('[apps.one]\napp = "whoami:app"', env={"SUPERVISOR_TOKEN": "t0ken"})
    assert s.http.get("/one/page").status_code == 401
    assert s.http.get("/one/page", headers={"Authorization": "Bearer t0ken"}).status_code == 200


def test_the_app_itself_answers_its_bare_prefix(s):
    assert s.http.get("/two").json() in serving(s, "two")


def test_a_connection_keeps_its_worker_while_that_is_no_busier(s):
    assert {ask(s, "/two/") for _ in range(4)} == serving(s, "two")
    with httpx.Client(base_url=s.http.base_url, verify=False) as http:
        (mine,) = {http.get("/two/").json() for _ in range(6)}
        if ask(s, "/two/") == mine:  # new connections take turns, and the next must go to `mine`
            ask(s, "/two/")
        held = background(ask, s, "/two/wait?busier")
        assert s.noted("busier") == [str(mine)]
        assert http.get("/two/").json() != mine
        s.open_gate("busier")
        held.result()


def test_affinity_keeps_a_client_on_its_worker_while_that_serves(s):
    homes = {client: ask(s, "/sticky/", client) for client in (f"192.0.2.{n}" for n in range(8))}
    assert set(homes.values()) == serving(s, "sticky")
    client, home = next(iter(homes.items()))
    neighbours = {other: pid for other, pid in homes.items() if pid != home}
    os.kill(home, signal.SIGSTOP)
    held = [background(ask, s, "/sticky/", client) for _ in range(3)]
    give_up = time.monotonic() + 1.5  # by when the calls of a silent worker would have gone elsewhere
    while time.monotonic() < give_up:
        assert {other: ask(s, "/sticky/", other) for other in neighbours} == neighbours
    os.kill(home, signal.SIGCONT)
    assert [call.result() for call in held] == [home] * 3

    os.kill(home, signal.SIGKILL)
    eventually(lambda: home not in serving(s, "sticky"))
    moved = ask(s, "/sticky/", client)
    eventually(lambda: len(serving(s, "sticky")) == 2)
    assert {ask(s, "/sticky/", client) for _ in range(4)} == {moved}
    assert {other: ask(s, "/sticky/", other) for other in neighbours} == neighbours


def test_affinity_covers_handlers(s):
    assert len({s.call("sticky", "pid") for _ in range(4)} | {ask(s, "/sticky/pid", method="POST")}) == 1
    homes = {client: ask(s, "/sticky/", client) for client in (f"198.51.100.{n}" for n in range(8))}
    assert len(set(homes.values())) == 2
    for client, home in homes.items():
        assert ask(s, "/sticky/pid", client, "POST") == home
        assert s.call("sticky", "pid", metadata={"x-forwarded-for": client}) == home


def test_a_web_request_may_have_a_key_and_a_timeout(s):
    first = background(s.http.get, "/two/wait?key", headers={"Call-Key": "k"})
    s.noted("key")
    second = s.http.get("/two/note?second", headers={"Call-Key": "k", "Call-Timeout": "0.2"})
    assert (second.status_code, s.notes("second")) == (504, [])
    assert "the caller's timeout of 0.2 s passed while the call waited for its key" in second.text
    s.open_gate("key")
    assert first.result().status_code == 200
    assert s.http.get("/two/", headers={"Call-Key": "k"}).status_code == 200
    assert s.http.get("/two/", headers={"Call-Timeout": "soon"}).status_code == 400


@pytest.mark.long
def test_the_wait_for_a_first_start_counts_towards_the_timeout(serve):
    s = serve(
        '[apps.one]\napp = "whoami:app"\nenv = {START_GATE = "start"}\ntimeouts = {"/brief" = 0.1}',
        start=False,
    ).start(wait=False)
    s.noted("start")
    late = background(s.http.get, "/one/sleep?2", headers={"Call-Timeout": "2.5"})
    for _ in range(10):
        assert "its `timeouts` entry of 0.1 s passed" in s.http.get("/one/brief").text
    s.open_gate("start")
    assert late.result().status_code == 504
