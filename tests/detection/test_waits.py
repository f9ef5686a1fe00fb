"""Where calls wait, and what a call holds while its threads and child processes run on."""

import contextlib
import re
import socket

import pytest

from app_protos.blame import blame
from app_protos.report_pb2 import StackFrame
from harness import APPS, background, eventually, failure

APP = '[apps.one]\napp = "waiting:app"\nhang_timeout = 300\n'
SOURCE = (APPS / "waiting.py").read_text().splitlines()


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(APP)


@contextlib.contextmanager
def requests(s, route, count=3):
    host, port = s.listeners["http"].split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            client = stack.enter_context(socket.create_connection((host, int(port))))
            client.sendall(f"GET /one/{route} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        yield


def says(s, route, code, rest):
    """Waits until the sentence names the line of waiting.py that holds `code`."""

    def fits():
        print(said := s.call("one", "where", route, timeout=60))
        match = re.fullmatch(r"waiting\.py:(\d+) (.*)", said)
        return match and code in SOURCE[int(match[1]) - 1] and match[2] == rest

    eventually(fits, 20)


@pytest.mark.parametrize(
    ("route", "code", "rest"),
    [
        ("thread_lock", "with held", "thread_lock, on a lock"),
        ("thread_socket", "silent.recv", "thread_socket, on a socket"),
        ("thread_queue", "Queue().get()", "thread_queue, on a queue"),
        ("thread_child", "subprocess.run", "thread_child, on a child process"),
        ("in_gather", "await async_held", "inner, on a lock"),
        ("in_group", "await async_held", "inner, on a lock"),
        ("in_generator", "await async_held", "inner, on a lock"),
        ("in_stream", "await async_held", "inner, on a lock"),
        ("in_wait_for", "wait_for", "in_wait_for, on a lock"),
        ("task_socket", "readline", "task_socket, on a socket"),
        ("library_thread", "run_sync", "library_thread, on a queue"),
        ("task_child", "create_subprocess_exec", "task_child, on a child process"),
        ("own_child", "run_in_process", "own_child, on a child process"),
        ("pool_child", "def crunch", "crunch, on a child process"),
    ],
)
def test_the_apps_own_line_is_named_with_what_it_waits_on(s, route, code, rest):
    with requests(s, route, 2):
        says(s, route, code, rest)


def test_calls_that_were_cancelled_are_remembered_where_they_stood(serve):
    s = serve(APP + "timeout = 0.5")
    assert s.http.get("/one/task_lock").status_code == 504
    eventually(lambda: s.call("one", "held_calls", timeout=60) == 0)
    says(s, "task_lock", "async with async_held", "task_lock, on a lock")
    assert s.call("one", "where", "never_called", timeout=60) == ""


def test_calls_that_only_queue_are_told_where_the_pools_threads_stand(s):
    assert s.http.get("/one/fill").status_code == 200
    eventually(lambda: s.metric("supervisor_offload_threads", app="one", pool="two") == 2)
    with requests(s, "behind", 200):
        says(
            s,
            "behind",
            "silent.recv",
            "thread_socket, on a socket, which fills the pool two that they queue for",
        )


@pytest.mark.long
@pytest.mark.parametrize("how", ["process_pool", "own_executor", "subtask", "subprocess", "join", "result"])
def test_a_key_is_held_until_all_that_the_call_started_has_returned(serve, how):
    s = serve(APP)
    if how in ("join", "result"):
        s.call("one", "give_up", how, key="k")
    else:
        call = s.begin("one", "start", how, key="k")
        s.noted("stuck")
        call.cancel()
    retry = background(s.call, "one", "record", key="k")
    assert failure(s.call, "one", "record", key="k", timeout=0.5).reason == "deadline_exceeded"
    assert s.call("one", "held_calls") == 1  # so the loop is not blocked either
    assert s.notes("record") == []
    s.open_gate("stuck")
    assert retry.result() == s.app("one")["pid"]


@pytest.mark.long
def test_a_process_pool_full_of_strands_gets_its_worker_replaced(serve):
    s = serve('[apps.one]\napp = "waiting:app"\nhang_timeout = 1')
    old = s.app("one")["pid"]
    s.strand(2, "start", "process_pool")
    assert s.metric("supervisor_offload_stranded_threads", pool="ProcessPoolExecutor") == 2
    failure(s.call, "one", "start", "process_pool", timeout=0.3)
    s.replaced("one", old)
    summary = s.incident("one")["summary"]
    assert summary.startswith("2 of 2 processes in pool ProcessPoolExecutor are stranded in scratch.py:")


def test_a_strand_that_runs_none_of_the_apps_code_is_blamed_on_the_line_that_awaited_it(serve):
    s = serve(APP + "strand_timeout = 0.3")
    failure(s.call, "one", "start", "library_only")
    line = re.search(r"stranded in waiting\.py:(\d+) start$", s.incident("one")["summary"])[1]
    assert "held.acquire" in SOURCE[int(line) - 1]


@pytest.mark.parametrize(
    ("files", "blamed"),
    [
        (["/srv/a/main.py", "/srv/a/.venv/lib/python3.11/site-packages/psycopg/waiting.py"], "main.py"),
        (["/v/site-packages/fastapi/routing.py", "/src/shop.py", "/v/site-packages/redis/io.py"], "shop.py"),
        (
            [
                f"/v/site-packages/{file}"
                for file in ("django/base.py", "shop/views.py", "psycopg/waiting.py")
            ],
            "views.py",
        ),
        (["/v/site-packages/starlette/base.py", "/usr/lib/python3.11/asyncio/locks.py"], "base.py"),
    ],
)
def test_an_app_is_found_outside_its_folder_too(files, blamed):
    assert blame([StackFrame(file=file, line=1, function="f") for file in files], "/srv/a") == f"{blamed}:1 f"
