"""The commands, the logs, the metrics and the traces."""

import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness import SUPERVISOR, alive, background, eventually, failure, run


def apps(*names, **settings):
    return "".join(f'[apps.{name}]\napp = "sample:app"\n{settings.get(name, "")}\n' for name in names)


def pids(s):
    return {app["name"]: app["pid"] for app in s.status()["apps"]}


def test_reload_touches_only_what_changed(serve):
    s = serve(apps("same", "changed", "secret", "removed", secret='env_file = "env"'), start=False)
    (s.folder / "env").write_text("KEY=old")
    before = pids(s.start())
    draining = background(s.call, "removed", "wait", "gate")
    s.noted("gate")
    (s.folder / "env").write_text("KEY=new")
    s.write(apps("same", "changed", "secret", "added", secret='env_file = "env"', changed="threads = 2"))
    s.file.write_text(s.file.read_text().replace("[server]", "[server]\nmax_incidents = 9"))
    plan = s.json("reload", "--dry-run")
    assert plan == {
        "added": ["added"],
        "changed": ["changed", "secret"],
        "removed": ["removed"],
        "unchanged": ["same"],
        "needs_full_restart": ["server.max_incidents"],
        "failed": {},
    }
    assert pids(s) == before
    with s.load("same"), s.load("changed", same_pid=False):
        assert s.json("reload") == plan
    assert [name for name, pid in pids(s).items() if pid not in before.values()] == [
        "changed",
        "secret",
        "added",
    ]
    assert s.call("secret", "about")["env"]["KEY"] == "new"
    assert s.metric("supervisor_restarts_total", reason="config") == 2
    assert failure(s.call, "removed", "pid").reason == "unknown_app"
    s.open_gate("gate")
    assert draining.result() == before["removed"]
    eventually(lambda: not alive(before["removed"]))


def test_an_invalid_file_changes_nothing_and_blocks_no_command(serve):
    s = serve(apps("one"))
    before = pids(s)
    s.file.write_text("[server\n")
    result = s.cli("reload")
    assert (result.returncode, "not valid TOML" in result.stderr) == (2, True)
    s.process.send_signal(signal.SIGHUP)
    eventually(lambda: "nothing was reloaded" in s.log())
    assert pids(s) == before
    assert s.json("restart", "one")["pid"] != before["one"]


def test_settings_that_cannot_start_leave_the_old_ones_in_force(serve):
    s = serve(apps("one"))
    old = pids(s)["one"]
    s.write('[apps.one]\napp = "sample:nope"')
    result = s.cli("reload")
    assert (result.returncode, "no attribute 'nope'" in result.stdout) == (1, True)
    failure(s.call, "one", "crash")
    assert s.call("one", "pid") != old


def test_sighup_and_restart_read_the_file(serve):
    s = serve(apps("one"))
    s.write(apps("one", "two"))
    s.process.send_signal(signal.SIGHUP)
    eventually(lambda: pids(s).get("two"))
    s.write(apps("one", "two", one='env = { KEY = "new" }'))
    s.restart("one")
    assert s.call("one", "about")["env"]["KEY"] == "new"
    assert s.json("reload")["unchanged"] == ["one", "two"]


def test_watch_restarts_only_the_app_whose_files_changed(serve, tmp_path):
    source = (
        "from app_worker import App\nfrom {0}_version import V\napp = App()\n"
        "@app.handler\ndef version(): return V"
    )
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(source.format(name))
        (tmp_path / f"{name}_version.py").write_text("V = 1")
    text = '[apps.a]\napp = "a:app"\n[apps.b]\napp = "b:app"\n'
    s = serve(text, "--watch", directory=tmp_path)
    before = pids(s)
    eventually(lambda: "watching for changes" in s.log())
    (tmp_path / "a_version.py").write_text("V = (")
    eventually(lambda: s.app("a")["start_error"])
    s.file.unlink()  # as an editor may before it saves; the next restart shows that the watch has looked
    (tmp_path / "a_version.py").write_text("V = 2")
    eventually(lambda: s.call("a", "version") == 2)
    s.write(text + '[apps.c]\napp = "b:app"')
    eventually(lambda: pids(s).get("c"))
    assert pids(s)["b"] == before["b"]


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(apps("one", "two") + '[apps.bad]\napp = "nope:app"\nrequired = false')


def test_status(s):
    s.call("one", "echo", 1)
    status = s.json("status")
    assert set(status["listeners"]) == {"grpc", "http", "metrics"}
    one, _, bad = status["apps"]
    assert (one["state"], one["restarts"], one["memory_bytes"] > 1 << 20, bad["pid"]) == (
        "ready",
        0,
        True,
        None,
    )
    heading, row, *_ = (table := s.cli("status").stdout).splitlines()
    assert (heading.split()[:3], row.split()[:3]) == (
        ["APP", "STATE", "PID"],
        ["one", "ready", str(one["pid"])],
    )
    assert "No module named 'nope'" in table
    assert json.loads(run("status", "--json", "--admin", s.folder / ".supervisor/admin.sock").stdout)["apps"]
    assert run("status", cwd=s.folder).returncode == 0
    assert s.probes.get("/startupz").status_code == 200
    with subprocess.Popen(
        [SUPERVISOR, "status", "--watch", "--json", "--apps", s.file], stdout=subprocess.PIPE
    ) as watch:
        first, second = (json.loads(watch.stdout.readline())["apps"][0]["uptime_seconds"] for _ in range(2))
        watch.terminate()
    assert second > first


def test_exit_codes(s, serve):
    for command in ("restart", "stop", "start", "stacks", "logs", "incidents", "call", "status"):
        result = s.cli(command, "nope", "--json")
        assert (result.returncode, json.loads(result.stdout)["error"]["reason"]) == (1, "unknown_app"), (
            command
        )
    assert (run().returncode, run("restart").returncode, run("status", "--admin", "x").returncode) == (
        2,
        2,
        2,
    )
    result = serve(apps("one"), start=False).cli("status")
    assert (result.returncode, "is `supervisor serve` running" in result.stderr) == (1, True)
    assert "If it was given --state-dir" in result.stderr


def test_call(s):
    assert s.json("call", "one", "older", '{"name": "Ann", "age": 3}') == {"name": "Ann", "age": 4}
    assert s.cli("call", "one", "count", "2").stdout == "0\n1\n"
    assert s.cli("call", "one", "raw", "-", input="as it is").stdout == "as it is"
    about = s.json("call", "one", "about", "--timeout", "500", "--metadata", "Tenant=acme")
    assert (about["remaining"] > 400, about["metadata"]["tenant"]) == (True, "acme")
    result = s.cli("call", "one", "older", "{name: Ann}")
    assert (result.returncode, "invalid_request" in result.stderr) == (1, True)
    listing = s.cli("call", "one").stdout
    assert "older(Person) -> Person\n    A year on.\n    name: string" in listing
    assert "count(int) -> stream of int" in listing
    (older,) = [handler for handler in s.json("call", "one")["handlers"] if handler["name"] == "older"]
    assert older["request"]["schema"]["required"] == ["name", "age"]


def test_a_command_shows_progress_while_it_waits(s):
    with subprocess.Popen(
        [SUPERVISOR, "call", "two", "wait", '"gate"', "--apps", s.file], stderr=subprocess.PIPE
    ) as call:
        assert call.stderr.readline().startswith(b"waiting for two, ")
        s.open_gate("gate")
        call.communicate()  # a further line must not meet a closed pipe
    assert call.returncode == 0


def test_openapi(s):
    document = s.http.get("/openapi.json").json()
    assert {"/one/older", "/two/older"} <= set(document["paths"])
    assert all(path.startswith("/one/") for path in s.http.get("/one/openapi.json").json()["paths"])
    operation = document["paths"]["/one/older"]["post"]
    for status, request in (("200", {"name": "Ann", "age": 3}), ("default", {})):
        schema = operation["responses"][status]["content"]["application/json"]["schema"]
        jsonschema.validate(s.http.post("/one/older", json=request).json(), document | schema)
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == ["name", "age"]


def test_made_up_names_never_become_labels(s):
    for app, handler in (("invented", "echo"), ("one", "invented"), ("bad", "invented")):
        failure(s.call, app, handler)
        s.http.post(f"/{app}/{handler}")
    s.call("two", "plain_echo", 1)
    assert "invented" not in s.probes.get("/metrics").text
    assert s.metric("supervisor_calls_total", app="one", code="unknown_handler") == 2
    assert s.metric("supervisor_calls_total", app="two", handler="plain_echo", code="ok") == 1
    assert s.metric("supervisor_call_duration_seconds_count", app="two", handler="plain_echo") == 1
    assert s.metric("supervisor_offload_stranded_threads", app="bad") == 0


def test_the_open_page_shows_no_error_text(s):
    page = s.probes.get("/").text
    assert "1 of 3 apps need attention" in page
    assert "nope" not in page
    assert s.probes.post("/").status_code == 405


def test_each_line_has_its_app_and_its_call(s):
    command = [SUPERVISOR, "logs", "one", "-f", "--json", "--apps", s.file]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        assert "is ready" in json.loads(follower.stdout.readline())["message"]
        s.call("two", "say", "not this one")
        call_id = s.call("one", "say", "hello\nforged \x1b[2J")
        lines = []
        while not lines or (lines[-1]["level"], lines[-1]["call_id"]) != ("WARNING", call_id):
            lines.append(json.loads(follower.stdout.readline()))
        follower.terminate()
    assert {line["app"] for line in lines} == {"one"}
    mine = [line["message"] for line in lines if line["call_id"] == call_id]
    assert mine == ["hello", "forged \x1b[2J", "sample: hello\nforged \x1b[2J"]
    for text in (s.cli("logs").stdout, eventually(lambda: "| forged" in s.log() and s.log())):
        assert "\x1b" not in text
        assert all(
            f"one[{s.app('one')['pid']}] call={call_id}" in line
            for line in text.splitlines()
            if "forged" in line
        )


@pytest.mark.parametrize("reader", ["file", "nobody", "gone"])
def test_no_output_blocks_a_call(serve, reader):
    s = serve(apps("one", "other"), start=False)
    unread, output = os.pipe()
    s.start(**({} if reader == "file" else {"stdout": output, "stderr": output}))
    if reader == "gone":
        os.close(unread)
    with s.load("other"), s.load("one"):
        for how in ("binary", "long", "many"):
            s.call("one", "flood", how)
    if reader == "file":
        eventually(lambda: "lines were dropped" in s.log())
        assert "\\xff\\xfe bad \\x1b[2J bytes" in s.log()
        assert max(map(len, s.log().splitlines())) < 17_000
    s.process.terminate()
    assert s.process.wait(60) == 0


def test_a_trace_runs_from_the_caller_into_an_offloaded_thread(serve, tmp_path):
    spans = {}

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for resource in request.resource_spans:
                spans.update({span.name: span for scope in resource.scope_spans for span in scope.spans})
            self.send_response(200)
            self.end_headers()

    (tmp_path / "traced.py").write_text(
        "from opentelemetry import trace\nfrom app_worker import App, run_in_thread\napp = App()\n"
        "@app.handler\nasync def work():\n"
        "    await run_in_thread(lambda: trace.get_tracer('t').start_span('query').end())"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        s = serve('[apps.one]\napp = "traced:app"', directory=tmp_path, env=env)
        s.call("one", "work", metadata={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
        s.process.terminate()  # both processes export what they hold as they stop
        assert s.process.wait(60) == 0
        receiver.shutdown()
    chain = [spans[name] for name in ("one/work", "work", "query")]
    assert {span.trace_id.hex() for span in chain} == {"ab" * 16}
    assert [span.parent_span_id for span in chain] == [b"\xcd" * 8, chain[0].span_id, chain[1].span_id]
