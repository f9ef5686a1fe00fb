import compileall
import contextlib
import os
import signal

import pytest

from harness import ROOT, Supervisor, eventually

PAIR = """
[apps.one]
app = "{app}:app"
{settings}
[apps.other]
app = "sample:app"
"""


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and so would each process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under PYTHONDONTWRITEBYTECODE, each of those would compile our source anew.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for folder in ("supervisor", "worker", "protos", "tests/apps"):
            compileall.compile_dir(ROOT / folder, quiet=2)


@contextlib.contextmanager
def _supervisors(folders):
    started = []

    def serve(apps, *arguments, start=True, folder=None, **options):
        supervisor = Supervisor(folder or folders.mktemp("s"), apps, **options)
        started.append(supervisor)
        return supervisor.start(*arguments) if start else supervisor

    yield serve
    for supervisor in started:
        supervisor.stop(drain=0.5)
    for supervisor in started:
        if supervisor.process:
            log = supervisor.log()
            print(log[-6000:])
            if not supervisor.may_log_front_stacks:
                assert "/app_supervisor/" not in log, "the front logged a traceback of its own"


@pytest.fixture
def serve(tmp_path_factory):
    with _supervisors(tmp_path_factory) as serve:
        yield serve


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    with _supervisors(tmp_path_factory) as serve:
        yield serve


@pytest.fixture
def pair(serve):
    """The app `one`, with `other` under load beside it. `other` must keep its pid and lose no call."""
    with contextlib.ExitStack() as stack:

        def pair(settings="", app="sample", **options):
            supervisor = serve(PAIR.format(app=app, settings=settings), **options)
            stack.enter_context(supervisor.load("other", callers=1))
            return supervisor

        yield pair


@pytest.fixture
def nothing_is_left(s):
    """After the test, the module's supervisor holds no call or byte, and has replaced no worker."""
    yield
    eventually(
        lambda: all(app["buffered_bytes"] == app["calls_in_flight"] == 0 for app in s.status()["apps"])
    )
    assert all(app["restarts"] == 0 for app in s.status()["apps"])


@pytest.fixture
def stalling(serve):
    def stalling(settings=""):
        return serve(f'[apps.one]\napp = "stalling:app"\nhang_timeout = 1\n{settings}')

    return stalling
