"""An app is imported as it would be in a shell in its directory, whatever was imported before it."""

import os
import signal
import textwrap

import pytest

from harness import alive, eventually

SERVES_RESULT = """
from app_worker import App
app = App()
@app.handler
def get(): return result
@app.handler
def run(expression: str): return eval(expression)
"""


@pytest.fixture
def apps(serve, tmp_path):
    """Serve apps given as `name=(source, settings)`, each from a folder of its own."""

    def start(files=None, **sources):
        table = ""
        for name, (source, settings) in sources.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "main.py").write_text(textwrap.dedent(source) + SERVES_RESULT)
            table += f'[apps.{name}]\napp = "main:app"\ndirectory = "{tmp_path / name}"\n{settings}\n'
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return serve(table)

    return start


# `preload`, and names that the worker uses.


def test_preloaded_libraries_see_the_variables_that_they_read(apps, tmp_path):
    source = """
        import os, prometheus_client
        prometheus_client.Counter("hits", "").inc()
        result = [os.path.exists("metrics") and len(os.listdir("metrics")), id(prometheus_client)]
    """
    preload = 'preload = ["prometheus_client"]\n'
    s = apps(
        {"multi/metrics/.keep": ""},
        multi=(source, preload + 'env = { PROMETHEUS_MULTIPROC_DIR = "metrics" }'),
        a=(source, preload + 'env = { TENANT = "a" }'),
        b=(source, preload + 'env = { TENANT = "b" }'),
    )
    multi, a, b = (s.call(name, "get") for name in ("multi", "a", "b"))
    assert multi[0] == 2
    assert a == b, "apps whose variables it does not read share one import"


def test_relative_paths_in_env_start_at_the_apps_directory(apps):
    s = apps(
        {"one/src/needy.py": "import os\nURL = os.environ['URL']", "one/src/resource/__init__.py": "X = 1"},
        one=(
            "import needy, resource\nresult = [needy.URL, resource.X]",
            'preload = ["needy"]\nenv = { PYTHONPATH = "src", URL = "here" }',
        ),
    )
    assert s.call("one", "get") == ["here", 1]


def test_an_apps_modules_may_have_names_that_the_worker_uses(apps):
    names = ["resource", "secrets", "anyio", "google"]
    files = {f"one/{name}/{file}.py": "X = 1" for name in names for file in ("__init__", "models")}
    files |= {"one/random.py": "raise ValueError", "two/email/__init__.py": "", "two/email/mine.py": ""}
    imports = "".join(f"import {name}.models\n" for name in names)
    s = apps(
        files,
        one=(f"{imports}import random\nresult = [resource.models.X, secrets.X, anyio.X, google.X]", ""),
        two=("import email.mine", ""),
    )
    assert s.call("one", "get") == [1] * 4
    assert "the app's module 'email' has the name of one that the worker uses" in s.app("two")["start_error"]


def test_nest_asyncio_works_on_asyncios_own_loop(apps, tmp_path):
    source = """
        import asyncio, nest_asyncio
        nest_asyncio.apply()
        async def inner(): return await asyncio.to_thread(int, "7")
    """
    s = apps(one=(source, 'loop = "asyncio"'), two=(source, ""))
    with open(tmp_path / "one/main.py", "a") as file:
        file.write("@app.handler\nasync def nested(): return asyncio.run(inner())")
    s.restart("one")
    assert s.call("one", "nested") == 7
    assert 'set `loop = "asyncio"`' in s.app("two")["start_error"]


# `preload_app`.


def test_a_preloaded_app_is_imported_once_for_each_deploy(apps):
    source = """
        import logging, numpy, os, sqlite3, tempfile
        logging.basicConfig(filename="app.log")
        sqlite3.connect("data.db").execute("create table if not exists t (x)").connection.close()
        with open(os.environ["SCRATCH"] + "/imports.notes", "a") as file: print(os.getpid(), file=file)
        result = [os.environ["KEY"], tempfile.mkdtemp(), numpy.random.rand()]
    """
    s = apps(one=(source, 'preload_app = true\nenv = { KEY = "mine" }'))
    first, draws = s.call("one", "get"), set()
    for _ in range(3):
        draws.add(s.call("one", "run", "numpy.random.rand()"))
        os.kill(pid := s.app("one")["pid"], signal.SIGKILL)
        s.replaced("one", pid)
    assert (first[0], s.call("one", "get"), len(draws), os.path.isdir(first[1])) == ("mine", first, 3, True)
    (template,) = s.notes("imports")
    s.restart("one")
    assert len(s.notes("imports")) == 2
    eventually(lambda: not alive(int(template)) and not os.path.exists(first[1]))


def test_a_preloaded_app_that_is_unsafe_or_broken_is_named(apps):
    cases = {
        "from threading import *\nThread(target=Event().wait, name='poller').start()": "(poller)",
        "import socket\nkept = socket.create_server(('127.0.0.1', 0))": "a socket open (on 127.0.0.1:",
        "import sqlite3\nkept = sqlite3.connect('orders.db')": "/orders.db)",
        "import ctypes\nlibc = ctypes.CDLL(None)\n"
        "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)": "a native thread",
        "raise ValueError('no settings')": "ValueError: no settings",
        "import ctypes\nctypes.string_at(0)": 'main.py", line 2',
        "import time\n\ntime.sleep(1000)": 'main.py", line 3',
    }
    settings = 'preload_app = true\nstart_timeout = {}\nmax_backoff = "1h"'
    s = apps(
        **{
            f"app{number}": (source, settings.format(3 if "sleep" in source else 60))
            for number, source in enumerate(cases)
        }
    )
    for number, complaint in enumerate(cases.values()):
        eventually(lambda: complaint in s.app(f"app{number}")["start_error"])  # noqa: B023
