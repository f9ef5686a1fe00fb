"""A slow call gets one line in the log, which says where it waited. A long poll gets none."""

import contextlib
import re
import socket
import time

import grpc
import pytest

from benchmarks.corpus.dependencies import postgres
from harness import APPS, ROOT, background, eventually

SOURCE = ROOT / "tests/integration/apps/dawdling.py"
APP = """
[apps.{name}]
app = "dawdling:{target}"
slow_after = {slow_after}
hang_timeout = 60
env = {{ DATABASE = "{database}", UPSTREAM = "{upstream}", PYTHONPATH = "{apps}" }}
{more}
"""
DATABASE = ", on a socket to the database"
LOOP = ", holding the event loop"


def apps_toml(name, target="api", slow_after=1, database="", upstream="", more=""):
    return APP.format(apps=APPS, **locals())


def place(mark):
    """The line that has this comment, and its function."""
    before = re.split(rf"# {mark}\b", SOURCE.read_text())[0]
    function = re.findall(r"def (\w+)", before)[-1]
    return f"dawdling.py:{len(before.splitlines())} {function}"


def lines(s, app, route=""):
    return re.findall(rf"WARNING {app} call=(\w+): {re.escape(route) or '.*'} took (\S+) s(.*)", s.log())


def where(s, app, route):
    ((_, seconds, rest),) = eventually(lambda: lines(s, app, route))
    assert float(seconds) >= 2
    return rest.removeprefix(", mostly ")


def slow_places(s, app):
    ((route,),) = (one["routes"] for one in s.json("status", app)["apps"])
    return {one["place"]: one["calls"] for one in route["slow_places"]}


@pytest.fixture(scope="module")
def s(serve_for_module):
    upstream = serve_for_module(apps_toml("up", slow_after='"off"'), directory=SOURCE.parent)
    with postgres() as database:
        common = {"database": database.url(), "upstream": f"{upstream.http.base_url}/up/sleep?seconds=2"}
        targets = {"api": "api", "loop": "api", "flask": "site", "django": "django", "own": "app"}
        apps = [apps_toml(name, target, **common) for name, target in targets.items()]
        apps.append(apps_toml("narrow", "site", more="threads = 1", **common))
        yield serve_for_module("".join(apps), directory=SOURCE.parent)
    assert " took " not in upstream.log()


def test_tasks_and_threads_of_each_framework_and_driver(s):
    expected = {
        ("api", "/asyncpg"): place("asyncpg") + DATABASE,
        ("api", "/psycopg"): place("psycopg") + DATABASE,
        ("api", "/plain"): place("query") + DATABASE,
        ("api", "/to_thread"): place("query") + DATABASE,
        ("api", "/httpx"): place("httpx") + ", on a socket",
        ("api", "/requests"): place("requests") + ", on a socket",
        ("api", "/steps"): place("steps") + ", on a sleep",
        ("flask", "/query"): place("query") + DATABASE,
        ("django", "/query"): place("query") + DATABASE,
    }
    # The others make samples costly and so rare, and /steps needs several to tell its lines apart.
    calls = [background(s.http.get, f"/{app}{path}") for app, path in expected if path != "/steps"]
    assert {call.result().status_code for call in calls} == {200}
    assert s.http.get("/api/steps").status_code == 200
    assert {key: where(s, key[0], f"GET {key[1]}") for key in expected} == {
        key: f"in {words}" for key, words in expected.items()
    }
    ((call_id, *_),) = lines(s, "api", "GET /plain")
    assert "GET /plain took" in s.cli("logs", "api", "--call", call_id).stdout
    assert place("query") in s.cli("status", "api").stdout


def test_handlers_and_servicers(s):
    calls = [background(s.call, "own", name, timeout=60) for name in ("plain_handler", "async_handler")]
    calls.append(background(lambda: list(s.stream("own", "ticks", timeout=60))))
    with grpc.insecure_channel(s.listeners["grpc"]) as channel:
        channel.unary_unary("/lab.v1.Lab/One")(b"", timeout=60)
    assert [call.result() for call in calls] == [None, None, [1]]
    assert where(s, "own", "plain_handler") == f"in {place('query')}{DATABASE}"
    assert where(s, "own", "/lab.v1.Lab/One") == f"in {place('query')}{DATABASE}"
    assert where(s, "own", "async_handler") == f"in {place('async_handler')}, on a sleep"
    assert len(lines(s, "own")) == 3


@pytest.mark.parametrize(
    ("path", "mark", "rest"),
    [
        ("/thread_computes", "compute", ""),
        ("/computes", "compute", LOOP),
        ("/computes_in_turns", "compute", LOOP),
        ("/holds_gil", "holds_gil", LOOP),
    ],
)
def test_a_call_that_computes(s, path, mark, rest):
    s.http.get(f"/loop{path}")
    assert where(s, "loop", f"GET {path}") == f"in {place(mark)}{rest}"


def behind(s, app, first, second):
    """Call `second` while `first` runs, and return where it waited."""
    call = background(s.http.get, f"/{app}{first}")
    eventually(lambda: s.app(app)["calls_in_flight"])
    s.http.get(f"/{app}{second}")
    call.result()
    return eventually(lambda: lines(s, app, f"GET {second.partition('?')[0]}"))[0][2]


def test_a_call_that_blocks_the_loop_and_one_that_it_holds_up(s):
    held_up = behind(s, "loop", "/blocks", "/sleep?seconds=0.3")
    assert held_up == f", mostly waiting for the event loop, which was in {place('query')}{DATABASE}"
    assert where(s, "loop", "GET /blocks") == f"in {place('query')}{DATABASE}{LOOP}"


def test_a_call_that_only_queues_for_a_thread(s):
    words = f", mostly queued for the pool default, whose threads were in {place('query')}{DATABASE}"
    assert behind(s, "narrow", "/query", "/quick") == words


def test_long_polls_streams_and_slow_uploads_are_not_slow(serve):
    def body():
        for _ in range(4):
            yield b"x" * 1000
            time.sleep(0.5)

    s = serve(apps_toml("one"), directory=SOURCE.parent)
    for _ in range(10):
        s.http.get("/one/poll/event?seconds=0")
    eventually(lambda: s.app("one")["uptime_seconds"] > 3)
    paths = ["event?seconds=6"] * 10 + ["future", "loop", "queue", "stream"]
    calls = [background(s.http.get, f"/one/poll/{path}") for path in paths]
    calls.append(background(s.http.post, "/one/upload", content=body()))
    while not all(call.done() for call in calls):
        assert s.app("one")["problem"] == ""
        time.sleep(0.1)
    assert {call.result().status_code for call in calls} == {200}
    s.http.get("/one/sleep?seconds=1.1")
    eventually(lambda: lines(s, "one", "GET /sleep"))
    assert len(lines(s, "one")) == 1


def test_a_flood_is_limited_and_a_call_below_slow_after_still_leaves_its_place(serve):
    s = serve(apps_toml("one") + apps_toml("usual", slow_after=5), directory=SOURCE.parent)
    paths = ["/one/sleep?seconds=2"] * 40 + ["/usual/sleep?seconds=2", "/usual/sleep"]
    for call in [background(s.http.get, path) for path in paths]:
        call.result()
    words = f"in {place('sleep')}, on a sleep"
    eventually(lambda: (slow_places(s, "one"), slow_places(s, "usual")) == ({words: 40}, {words: 1}))
    assert (len(lines(s, "one")), len(lines(s, "usual"))) == (10, 0)


def test_a_call_that_times_out_or_waits_for_a_worker(serve, tmp_path):
    (tmp_path / "sleepy.py").write_text("import time\ntime.sleep(2)\nfrom dawdling import api")
    late = apps_toml("late", more="idle_timeout = 600\nrequired = false").replace("dawdling", "sleepy")
    late = late.replace(str(APPS), f"{APPS}:{tmp_path}")
    s = serve(apps_toml("one", more="timeout = 2.1") + late, directory=SOURCE.parent)
    woken = background(s.http.get, "/late/sleep")
    assert (s.http.get("/one/sleep?seconds=60").status_code, woken.result().status_code) == (504, 200)
    assert (
        where(s, "one", "GET /sleep") == f"in {place('sleep')}, on a sleep, and ended with deadline_exceeded"
    )
    assert where(s, "late", "GET /sleep") == "waiting for a worker"


def test_a_route_that_slows_is_a_problem_while_its_calls_still_run_and_until_a_deploy(serve):
    s = serve(apps_toml("one", slow_after=5), directory=SOURCE.parent)
    for _ in range(10):
        s.http.get("/one/sleep")
        time.sleep(0.3)
    calls = [background(s.http.get, "/one/sleep?seconds=8") for _ in range(8)]
    problem = eventually(lambda: s.app("one")["problem"])
    assert "GET /sleep" in problem and not any(call.done() for call in calls)
    s.restart("one")
    eventually(lambda: len(lines(s, "one")) == 8 and not s.app("one")["problem"])
    assert all(place("sleep") in rest for *_, rest in lines(s, "one"))


@pytest.mark.parametrize("route", ["event", "then_work"])
def test_a_slow_call_is_found_among_hundreds_of_long_polls(serve, route):
    """Some polls get their first sample only once their wait is over."""
    s = serve(apps_toml("one", more="max_calls = 1000"), directory=SOURCE.parent)
    host, port = s.listeners["http"].split(":")
    with contextlib.ExitStack() as stack:
        polls = [stack.enter_context(socket.create_connection((host, int(port)), 60)) for _ in range(400)]
        for poll in polls:
            poll.sendall(f"GET /one/poll/{route}?seconds=6 HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        s.http.get("/one/sleep?seconds=6")
        assert {poll.recv(12) for poll in polls} == {b"HTTP/1.1 200"}
    assert where(s, "one", "GET /sleep") == f"in {place('sleep')}, on a sleep"
    assert len(lines(s, "one")) == 1
