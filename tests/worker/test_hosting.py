"""What an app sets up for itself, or leaves running, fares as under its usual server."""

import math
import os
import signal
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, field_serializer

from app_worker import App
from app_worker.testing import TestClient
from harness import alive, eventually, failure

HABITS = "".join(
    f'[apps.{habit}]\napp = "habits:app"\nenv = {{ HABIT = "{habit}" }}\n'
    for habit in ("debug", "dict", "process", "none", "late")
)
PREFIXED = {
    "rooted": "habits:rooted",
    "api": "habits:rooted",
    "wrapped": "habits:wrapped",
    "proxied": "habits:behind_a_proxy",
    "copied": "habits:copied",
    "copied-rooted": "habits:copied_rooted",
    "django-asgi": "django_prefixed:asgi",
    "django-wsgi": "django_prefixed:wsgi",
}


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(
        HABITS + "".join(f'[apps.{name}]\napp = "{to}"\n' for name, to in PREFIXED.items())
    )


def own_lines(s, name):
    return [line.split()[-1] for line in s.notes(name) if line.startswith("shop ")]


def logged(s, app, text):
    return [line for line in s.log().splitlines() if app in line and text in line]


def test_logging_may_be_set_up_in_a_lifespan(s):
    s.http.get("/debug/log")
    assert own_lines(s, "debug") == ["debug", "info", "warning"]
    eventually(lambda: logged(s, "debug[", "a printed line"))
    assert not logged(s, "debug[", "a line at")


def test_logging_may_be_set_up_in_a_request_and_has_pythons_default_level(s):
    s.http.get("/late/log?first=plain")
    assert own_lines(s, "plain") == ["warning"]


def test_dict_config_does_not_silence_the_workers_own_log(s):
    s.http.get("/dict/log")
    assert own_lines(s, "dict") == ["info", "warning"]
    assert s.http.get("/dict/broken").status_code == 500
    eventually(lambda: "LookupError: the reason why" in s.log())


def test_an_app_with_no_logging_set_up_shows_what_it_would_under_uvicorn(s):
    s.http.get("/none/log")
    eventually(lambda: logged(s, "none[", "a printed line") and logged(s, "none[", "through the server"))
    assert logged(s, "none[", "shop: a line at warning")
    assert not logged(s, "none[", "a line at info") and not logged(s, "none[", "a bare line")


def test_streams_signals_and_the_loop_are_the_apps_to_set(s):
    pid = s.app("process")["pid"]
    assert s.http.get("/process/log").status_code == 200
    eventually(lambda: logged(s, "process[", "a printed line"))
    for count, number in enumerate((signal.SIGUSR1, signal.SIGUSR2), 1):
        os.kill(pid, number)
        assert s.noted("signalled", count)[-1] == str(pid)


@pytest.mark.parametrize("name", ["rooted", "wrapped", "proxied"])
def test_an_app_with_its_own_root_path_sees_what_it_would_under_uvicorn(s, name):
    assert s.http.get(f"/{name}/where").json() == ["/api", "/where", "/api/where"]
    assert s.http.get(f"/{name}/api/where").json() == ["/api", "/api/where", "/api/where"]


@pytest.mark.parametrize("how", ["dict", "method", "copy", "deepcopy"])
def test_middleware_may_copy_the_scope(s, how):
    assert s.http.get(f"/copied/where?{how}").json() == ["/copied", "/copied/where", "/copied/where"]
    assert s.http.get(f"/copied-rooted/where?{how}").json() == ["/api", "/where", "/api/where"]


def test_a_root_path_may_be_the_apps_own_prefix(s):
    assert s.http.get("/api/where").json() == ["/api", "/api/where", "/api/where"]


@pytest.mark.parametrize("name", ["django-asgi", "django-wsgi"])
def test_djangos_force_script_name(s, name):
    assert s.http.get(f"/{name}/where").text == "/api/where"


def test_a_restart_waits_for_jobs_in_threads_and_executors(serve):
    s = serve('[apps.one]\napp = "habits:app"\ndrain_timeout = 100')
    old = s.app("one")["pid"]
    s.http.get("/one/jobs/go")
    s.http.get("/one/log")
    s.noted("go", 5)
    s.restart("one")
    eventually(lambda: "stopping: waiting for" in s.log())
    assert s.notes("finished") == ["task"]
    s.open_gate("go")
    eventually(lambda: not alive(old))
    threads = {"thread", "thread of a thread", "to_thread"}
    executors = {"executor", "queued in the executor", "default executor"}
    assert set(s.notes("finished")) == {"task", *threads, *executors}
    assert "cut short" not in s.log()

    old = s.app("one")["pid"]
    s.http.get("/one/idle")
    s.restart("one")
    eventually(lambda: not alive(old))  # long before drain_timeout


@pytest.mark.long
def test_jobs_that_outlast_drain_timeout_are_named(serve):
    s = serve('[apps.one]\napp = "habits:app"\ndrain_timeout = 2')
    s.http.get("/one/jobs/never-opened")
    s.noted("never-opened", 5)
    s.restart("one")
    (line,) = eventually(lambda: logged(s, "one", "stopping: cut short"))
    assert "job (3)" in line
    assert "thread mailer" in line


class Reading(BaseModel):
    value: float
    extra: Any = None


class Spelt(Reading):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Blanked(Reading):
    @field_serializer("value", when_used="json")
    def blank(self, value):
        return None if math.isnan(value) else value


def client_for(annotation, value):
    app = App()

    @app.handler
    def get() -> annotation:
        return value

    return TestClient(app)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, math.inf),
        (float | None, -math.inf),
        (Any, {"a": [None, math.nan]}),
        (list[Reading], [Reading(value=math.nan)]),
        (Reading, Reading(value=1, extra=[math.inf])),
    ],
)
def test_a_float_that_json_cannot_hold_is_an_error(annotation, value):
    error = failure(client_for(annotation, value).call, "get")
    assert error.reason == "handler_error"
    assert "inf or nan" in error.message


@pytest.mark.parametrize(
    ("annotation", "value", "reply"),
    [
        (Any, ["null", None, "NaN Infinity", 1.5], ["null", None, "NaN Infinity", 1.5]),
        (Spelt, Spelt(value=math.inf), {"value": "Infinity", "extra": None}),
        (Blanked, Blanked(value=math.nan), {"value": None, "extra": None}),
    ],
)
def test_a_null_that_was_meant_is_kept(annotation, value, reply):
    assert client_for(annotation, value).call("get") == reply
