"""Only a deploy changes code, commands don't leak into one another, and the front's services last."""

import os
import resource
import signal

import pytest
from websockets.sync.client import connect

from harness import alive, altered_front, background, eventually, failure

VERSIONED = """
import os
from app_worker import App
app = App()
@app.handler
async def version(): return {}
@app.handler
async def crash(): os._exit(1)
"""


@pytest.fixture
def versioned(serve, tmp_path):
    def versioned(settings="", *arguments):
        (tmp_path / "shop.py").write_text(VERSIONED.format(1))
        return serve(f'[apps.one]\napp = "shop:app"\n{settings}', *arguments, directory=tmp_path)

    return versioned


@pytest.mark.parametrize("settings", ["", "exclusive = true", "workers = 2"])
def test_after_a_failed_deploy_a_crash_brings_back_the_code_that_was_serving(versioned, tmp_path, settings):
    s = versioned(settings)
    (tmp_path / "shop.py").write_text("half a file (")
    assert s.cli("restart", "one").returncode == 1
    failure(s.call, "one", "crash")
    assert [s.call("one", "version") for _ in range(4)] == [1] * 4


def test_an_edit_waits_for_a_deploy_and_status_says_so(versioned, tmp_path):
    s = versioned("idle_timeout = 0.3")
    loaded = s.app("one")["code_loaded"]
    assert not s.app("one")["code_differs"]
    (tmp_path / "shop.py").write_text(VERSIONED.format(2))
    failure(s.call, "one", "crash")
    assert s.call("one", "version") == 1
    eventually(lambda: s.app("one")["state"] == "idle")
    assert s.call("one", "version") == 1
    assert (s.app("one")["code_loaded"], s.app("one")["code_differs"]) == (loaded, True)
    assert "the code on disk differs" in s.cli("status").stdout
    s.restart("one")
    assert (s.call("one", "version"), s.app("one")["code_differs"]) == (2, False)
    (tmp_path / "shop.py").write_text(VERSIONED.format(3))
    s.json("stop", "one")
    s.json("start", "one")
    assert s.call("one", "version") == 3


def test_a_failed_deploy_changes_no_host(serve):
    s = serve('[apps.one]\napp = "sample:app"\nhosts = ["old.example"]')
    s.write('[apps.one]\napp = "sample:nope"\nhosts = ["new.example"]')
    assert s.cli("restart", "one").returncode == 1
    statuses = [
        s.http.post("/pid", headers={"Host": host}).status_code for host in ("old.example", "new.example")
    ]
    assert statuses == [200, 401]


def test_listing_handlers_does_not_undo_a_stop(serve):
    s = serve('[apps.one]\napp = "sample:app"\nenv = { NAME = "one" }', start=False)
    (s.folder / "one.slow").touch()
    s.start(wait=False)
    call = background(s.call, "one", "echo", 1)
    eventually(lambda: s.app("one")["calls_waiting"])
    stopping = background(s.json, "stop", "one")
    eventually(lambda: "admin: stop" in s.log())
    listing = background(s.cli, "call", "one")
    eventually(lambda: s.app("one")["state"] == "starting")
    s.open_gate("import")
    listing.result()
    assert (call.result(), stopping.result()["state"], s.app("one")["state"]) == (1, "stopped", "stopped")


def test_an_idle_app_can_be_reloaded_into_another_kind(serve):
    s = serve('[apps.one]\napp = "sample:app"\nidle_timeout = 0.2')
    eventually(lambda: s.app("one")["state"] == "idle")
    s.write('[apps.one]\napp = "stalling:api"\nidle_timeout = 0.2')
    s.json("reload")
    eventually(lambda: s.app("one")["state"] == "idle")
    assert s.http.get("/one/healthz").status_code == 200


def test_watch_sees_a_swapped_link_as_a_config_map_has(serve, tmp_path):
    def publish(version, apps):
        (folder := tmp_path / f"..{version}").mkdir()
        (folder / "shop.py").write_text(VERSIONED.format(version))
        s.write(apps)
        s.file.rename(folder / "apps.toml")
        s.file.symlink_to(tmp_path / "..data/apps.toml")
        (tmp_path / "..new").symlink_to(folder.name)
        (tmp_path / "..new").rename(tmp_path / "..data")

    one = '[apps.one]\napp = "shop:app"\n'
    s = serve(one, start=False, directory=tmp_path)
    (tmp_path / "shop.py").symlink_to("..data/shop.py")
    publish(1, one)
    s.start("--watch")
    eventually(lambda: "watching for changes" in s.log())
    publish(2, one + '[apps.two]\napp = "shop:app"')
    eventually(lambda: s.call("one", "version") == 2 and len(s.status()["apps"]) == 2)


def test_memory_checks_outlast_a_lack_of_descriptors(serve):
    s = serve('[apps.one]\napp = "sample:app"\nmax_memory = "80MiB"')
    limits = s.front.rlimit(resource.RLIMIT_NOFILE)
    until = s.app("one")["uptime_seconds"] + 1.5
    s.front.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    eventually(lambda: s.app("one")["uptime_seconds"] > until)
    s.front.rlimit(resource.RLIMIT_NOFILE, limits)
    background(s.call, "one", "grow", 150)
    assert s.incident("one")["reason"] == "memory"


def test_a_service_that_raises_is_started_again_and_fails_healthz_meanwhile(serve):
    s = serve('[apps.one]\napp = "sample:app"', start=False)
    (s.folder / "fault").touch()
    s.start(command=altered_front("failing_memory_check"))
    eventually(lambda: s.probes.get("/healthz").status_code == 503)
    assert s.call("one", "echo", 1) == 1
    (s.folder / "fault").unlink()
    eventually(lambda: s.probes.get("/healthz").status_code == 200)
    s.stop()
    assert "RuntimeError: planted" in s.log()
    (s.folder / "log").write_text("")  # the fixture would take that traceback for a fault


def test_calls_behind_a_spinning_loop_go_to_the_replacement_while_it_spins_on(pair):
    s = pair("hang_timeout = 2")
    old = s.app("one")["pid"]
    os.kill(old, signal.SIGSTOP)  # so that all of these are read together
    ahead = s.begin("one", "record", "ahead")
    eventually(lambda: s.app("one")["calls_in_flight"] == 1)
    spinning = s.begin("one", "spin", "gate")
    eventually(lambda: s.app("one")["calls_in_flight"] == 2)
    behind = [s.begin("one", "record", "behind") for _ in range(5)]
    eventually(lambda: s.app("one")["calls_in_flight"] == 7)
    os.kill(old, signal.SIGCONT)
    answers = [call.result().payload.decode() for call in behind]
    assert [ahead.result().payload.decode()] == s.notes("ahead")  # though it could not leave the worker
    s.open_gate("gate")
    assert spinning.result().payload.decode() == str(old)
    eventually(lambda: not alive(old))
    assert s.notes("behind") == answers == [str(s.app("one")["pid"])] * 5


def test_a_blocked_key_is_named_and_cuts_no_other_call(pair):
    s = pair("hang_timeout = 0.5")
    old = s.app("one")["pid"]
    long = background(s.call, "one", "wait", "gate")
    s.noted("gate")
    s.strand(1, key="k")
    waiting = background(s.call, "one", "pid", key="k")
    s.replaced("one", old)
    error = failure(s.call, "one", "pid", key="k", timeout=0.3)
    problem = eventually(lambda: "key" in (found := s.app("one")["problem"]) and found)
    for text in (error.message, problem):
        assert "to plain_wait holds" in text and "restart one --force" in text
    s.open_gate("gate")
    assert (long.result(), waiting.result()) == (old, s.app("one")["pid"])


def test_an_exclusive_app_waits_neither_for_a_spinning_loop_nor_for_an_open_websocket(serve):
    settings = 'exclusive = true\nhang_timeout = 0.5\ndrain_timeout = "1h"\nthreads = 1\n'
    s = serve(f'[apps.one]\napp = "sample:app"\n{settings}[apps.web]\napp = "stalling:app"\n{settings}')
    assert failure(s.call, "one", "spin", "never").reason == "worker_lost"
    assert "silent for 3" not in s.incident("one")["summary"]
    with connect(f"ws://{s.listeners['http']}/web/events", proxy=None):
        old = s.call("web", "poison")
        failure(s.call, "web", "plain", timeout=0.3)
        assert s.call("web", "plain") != old
