"""A leaked lock is proof of a hang. One that something holds is not, and a trial's refusal reaches nobody."""

import contextlib

import httpx
import pytest
from websockets.sync.client import connect

from harness import background, eventually

HELD = {
    "task": "lock",
    "timer": "lock",
    "thread_timer": "thread_lock",
    "deep": "thread_lock",
    "callback": "lock",
    "helper": "lock",
    "dependency": "lock",
    "pool": "pool",
}


def apps(names, settings=""):
    return "".join(f'[apps.{name}]\napp = "locks:app"\nhang_timeout = 1\n{settings}\n' for name in names)


def get(s, path, **options):
    with contextlib.suppress(httpx.TransportError):
        return s.http.get(path, **options)


def test_whatever_holds_a_lock_or_pool_keeps_its_worker(serve):
    s = serve(apps(HELD))
    pids = {name: s.http.get(f"/{name}/{route}").json() for name, route in HELD.items()}
    for name in HELD:
        background(get, s, f"/{name}/hold/{name}")
    waiting = {name: [] for name in HELD}
    while any(sum(not call.done() for call in calls) < 8 for calls in waiting.values()):
        for name, route in HELD.items():
            waiting[name].append(background(get, s, f"/{name}/{route}"))
        until = s.app("task")["uptime_seconds"] + 0.5
        eventually(lambda until=until: s.app("task")["uptime_seconds"] > until)
        assert len(s.notes("imports")) == len(HELD)
    assert {name: s.app(name)["pid"] for name in HELD} == pids
    assert (len(s.notes("imports")), s.incidents()) == (len(HELD), [])


@pytest.mark.parametrize(
    ("route", "settings", "trials"),
    [("lock", "", 0), ("thread_lock", "exclusive = true", 0), ("pool", "", 1)],
)
def test_a_leak_is_cured_beside_a_scheduler_and_an_idle_websocket(serve, route, settings, trials):
    s = serve(apps(["one"], settings))
    old = s.http.get(f"/one/{route}").json()
    with connect(f"ws://{s.listeners['http']}/one/idle", proxy=None):
        s.http.get("/one/leak")
        for _ in range(2):
            background(get, s, f"/one/{route}")
        eventually(lambda: "new calls will show" in (app := s.app("one"))["problem"] or app["restarts"])
        eventually(lambda: get(s, f"/one/{route}", timeout=2) and s.app("one")["restarts"])
    new = s.replaced("one", old)
    assert f"take_{'from_' * trials}{route}, on a" in s.incident("one")["summary"]
    assert len(new["trials"]) == trials
    assert all("took over" in trial["ending"] and trial["pid"] == new["pid"] for trial in new["trials"])


@pytest.mark.parametrize("refusal", ["redirect", "missing", "stream"])
def test_no_caller_sees_a_trials_refusal(serve, refusal):
    s = serve(apps(["one"]))
    s.http.post("/one/login")
    orders = f"/one/orders?refusal={refusal}"
    pid = s.http.get(orders).json()
    s.http.post(orders)
    (s.folder / "outage").touch()
    impatient = [background(s.http.request, method, orders, timeout=0.7) for method in ("GET", "POST") * 2]
    assert all(isinstance(call.exception(), httpx.TimeoutException) for call in impatient)
    eventually(lambda: "new calls will show" in s.app("one")["problem"])
    ran = len(s.notes("orders"))
    reading, writing = background(s.http.get, orders), background(s.http.post, orders)
    assert (writing.result().status_code, writing.result().json()["reason"]) == (502, "worker_lost")
    assert s.noted("orders", ran + 3)[-1] == str(pid)  # the GET has gone on, and the POST has not
    s.http.get("/one/hold/task")
    assert reading.result().json() == pid
    (trial,) = eventually(lambda: [one for one in s.app("one")["trials"] if one["ending"]])
    assert "calls were lost" in trial["why"] and "locks.py:" in trial["why"]
    assert trial["why"] in s.log() and trial["ending"] in s.cli("status", "one").stdout
    assert (s.app("one")["pid"], len(s.notes("orders"))) == (pid, ran + 3)
