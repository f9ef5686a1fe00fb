"""An app is imported as it would be in a shell in its directory, whatever was imported before it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from app_protos.process.shared_frameworks import FRAMEWORKS, NUMERIC
from app_worker.runtime.patches.imports import framework_survey
from harness import alive, eventually

SERVES_RESULT = """
from app_worker import App
app = App()
@app.handler
def get(): return result
@app.handler
def run(expression: str): return eval(expression)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def apps(serve, tmp_path):
    """Serve apps given as `name=(source, settings)`, each from a folder of its own."""

    def start(files=None, **sources):
        table = ""
        for name, (source, settings) in sources.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "main.py").write_text(textwrap.dedent(source) + SERVES_RESULT)
            table += f'[apps.{name}]\napp = "main:app"\ndirectory = "{tmp_path / name}"\n{settings}\n'
        write(tmp_path, files or {})
        return serve(table)

    return start


# `preload`, and names that the worker uses.


@pytest.mark.long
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


@pytest.mark.long
def test_relative_paths_in_env_start_at_the_apps_directory(apps):
    s = apps(
        {"one/src/needy.py": "import os\nURL = os.environ['URL']", "one/src/resource/__init__.py": "X = 1"},
        one=(
            "import needy, resource\nresult = [needy.URL, resource.X]",
            'preload = ["needy"]\nenv = { PYTHONPATH = "src", URL = "here" }',
        ),
    )
    assert s.call("one", "get") == ["here", 1]


@pytest.mark.long
def test_sitecustomize_sees_all_of_env_and_keeps_its_import_hook(apps):
    customize = """
        import os, sys, threading
        name, asked = os.environ["SERVICE"], set()
        class Finder:
            def find_spec(self, name, path, target=None): asked.add(name)
        sys.meta_path.insert(0, Finder())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    source = (
        "import sitecustomize as it\nit.asked.clear()\nimport flask\nresult = [it.name, 'flask' in it.asked]"
    )
    settings = 'preload_app = {}\nenv = {{ PYTHONPATH = "../agent", SERVICE = "{}" }}'
    s = apps(
        {"agent/sitecustomize.py": textwrap.dedent(customize)},
        one=(source, settings.format("false", "shop")),
        two=(source, settings.format("true", "mail")),
    )
    assert [s.call(name, "get") for name in ("one", "two")] == [["shop", True], ["mail", True]]


def test_annotations_may_name_what_only_a_type_checker_imports(serve, tmp_path):
    source = """
        from contextlib import asynccontextmanager
        from app_worker import App
        def site(environ: Environ, start_response: Start) -> Body:
            start_response("200 OK", [])
            return [b"hello"]
        @asynccontextmanager
        async def lifespan(app: Unknown) -> Unknown: yield
        both = App(wsgi=site, lifespan=lifespan)
    """
    lazily = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (tmp_path / "main.py").write_text(lazily + textwrap.dedent(source))
    s = serve('[apps.one]\napp = "main:site"\n[apps.two]\napp = "main:both"', directory=tmp_path)
    assert [s.http.get(f"/{name}/").text for name in ("one", "two")] == ["hello"] * 2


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


@pytest.mark.long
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
        result = [os.environ["KEY"], tempfile.mkdtemp(dir=os.environ["SCRATCH"]), numpy.random.rand()]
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
    eventually(lambda: not alive(int(template)))


@pytest.mark.long
def test_a_preloaded_app_may_have_several_workers_or_be_exclusive(apps):
    locks = (
        "import fcntl\nkept = open('lock', 'w')\nfcntl.flock(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)\nresult = 1"
    )
    notes = (
        "import os\nprint(os.getpid(), file=open(os.environ['SCRATCH'] + '/imports.notes', 'a'), flush=True)"
    )
    s = apps(
        alone=(locks, "preload_app = true\nexclusive = true"), many=(notes, "preload_app = true\nworkers = 3")
    )
    for imports in (1, 2):
        eventually(lambda: [one["state"] for one in s.app("many")["workers"]] == ["serving"] * 3)
        assert (len(s.notes("imports")), s.call("alone", "get")) == (imports, 1)
        s.restart("alone")
        s.restart("many")


@pytest.mark.long
def test_each_worker_reads_a_preloaded_file_from_where_the_import_left_it(apps):
    source = """
        import tempfile
        named, unnamed = open("data", "rb", buffering=0), tempfile.TemporaryFile(buffering=0)
        unnamed.write(b"abcdef")
        unnamed.seek(0)
        result = [named.read(2), unnamed.read(2)]
    """
    s = apps(
        {"one/data": "abcdef", "two/data": "abcdef", "two/library.py": textwrap.dedent(source)},
        one=(source, "preload_app = true"),
        two=("from library import *", 'preload = ["library"]'),
    )
    for name in ("one", "two") * 2:
        assert s.call(name, "run", "(named.read(2) + unnamed.read(2)).decode()") == "cdcd"
        os.kill(pid := s.app(name)["pid"], signal.SIGKILL)
        s.replaced(name, pid)


@pytest.mark.long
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


# Frameworks that are shared without being asked for.

# Each app notes which of the modules that it got were really run in its own process.
SPY = """
import sys
ran = set()
sys.addaudithook(lambda event, args: event == "exec" and ran.add(getattr(args[0], "co_filename", "")))
def own_import(module): return module.__file__ in ran
"""


def test_frameworks_are_imported_once_and_hidden_until_an_app_imports_them(apps):
    def source(*names):
        return (f"{SPY}before = set(sys.modules)\nimport {', '.join(names)}\n", "")

    web = sorted(FRAMEWORKS.keys() - NUMERIC)
    s = apps(
        web=source(*web),
        flask=source("flask"),
        numeric=source("numpy", "pandas", "flask"),
        refuses=(source("flask")[0], "preload = []"),
    )
    for app, names in {"web": web, "flask": ["flask"], "numeric": ["flask", "numpy", "pandas"]}.items():
        assert s.app(app)["shared"] == sorted({*names, "pydantic"})
        assert s.call(app, "run", f"[n for n in {names} if n in before or own_import(sys.modules[n])]") == []
    assert "shared libraries: flask, numpy, pandas, pydantic" in s.cli("status", "numeric").stdout
    assert "flask (3 of 4 apps)" in s.cli("status").stdout
    assert len({s.call(app, "run", "id(flask)") for app in ("web", "flask", "numeric")}) == 1
    assert not s.call("flask", "run", "bool({'django', 'fastapi', 'sqlalchemy'} & set(sys.modules))")
    assert (s.app("refuses")["shared"], s.call("refuses", "run", "own_import(flask)")) == ([], True)

    def maps(app):
        return Path(f"/proc/{s.app(app)['pid']}/maps").read_text()

    assert "sqlalchemy" not in maps("refuses")
    assert "numpy" not in maps("flask")


@pytest.mark.long
def test_an_app_that_could_tell_the_difference_gets_its_own_import(apps):
    """Each result is compared with that of a plain interpreter."""
    sources = {
        "variable": """
            import os
            os.environ["PANDAS_FUTURE_INFER_STRING"] = "0"
            import pandas
            result = pandas.options.future.infer_string
        """,
        "native": """
            import os
            os.environ["OPEN" + "BLAS_NUM_THREADS"] = "1"
            import numpy
            before = len(os.listdir("/proc/self/task"))
            numpy.ones((500, 500)) @ numpy.ones((500, 500))
            result = len(os.listdir("/proc/self/task")) - before
        """,
        "shadow": "import blinker, flask\nresult = flask.signals.Namespace.__module__",
        "own": "import jinja2, sqlalchemy\nresult = jinja2.MINE",
        "swap": """
            import sys, types
            sys.modules["idna"] = types.ModuleType("idna")
            import requests
            result = hasattr(requests.packages.idna, "encode")
        """,
        "patch": """
            import ssl
            class Context(ssl.SSLContext): pass
            ssl.SSLContext = Context
            import requests, urllib3
            result = urllib3.util.ssl_.SSLContext is Context
        """,
        "green": """
            from gevent import monkey
            monkey.patch_all(thread=False, queue=False, select=False, subprocess=False, os=False)
            import requests, ssl, urllib3
            result = urllib3.util.ssl_.SSLContext is ssl.SSLContext
        """,
        "inner": """
            from django.utils import text
            text.slugify = str
            from django.template import defaultfilters
            result = defaultfilters._slugify is str
        """,
        "logs": """
            import logging.config
            logging.config.dictConfig({"version": 1})
            import sqlalchemy
            result = logging.getLogger("sqlalchemy").disabled
        """,
        "forbidden": """
            import sys
            sys.modules["markupsafe"] = None
            try:
                import jinja2
            except ImportError as error:
                result = error.name
        """,
        "dependency": """
            import certifi
            certifi.where = lambda: "/etc/our-ca.pem"
            import requests
            result = requests.utils.DEFAULT_CA_BUNDLE_PATH
        """,
        "standard": """
            import urllib.parse
            vars(urllib.parse)["quote"] = str
            import requests
            result = requests.compat.quote is str
        """,
        "unseen": """
            import importlib
            vars(importlib.import_module("django.utils.text"))["slugify"] = str
            from django.template import defaultfilters
            result = defaultfilters._slugify is str
        """,
        "lazy": """
            import importlib.util, sys
            if False:
                import requests
            spec = importlib.util.find_spec("requests")
            spec.loader = importlib.util.LazyLoader(spec.loader)
            requests = sys.modules["requests"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(requests)
            result = ["requests.api" in sys.modules, requests.codes.ok, "requests.api" in sys.modules]
        """,
        "hook": """
            import sys
            class Finder:
                asked = set()
                def find_spec(self, name, path, target=None): self.asked.add(name)
            sys.meta_path.insert(1, Finder())
            import fastapi, flask, pydantic, requests, sqlalchemy.orm
            with sqlalchemy.orm.Session(sqlalchemy.create_engine("sqlite://")) as session:
                row = session.execute(sqlalchemy.text("select '<' as sign")).one()
            result = [
                {"flask.app", "pydantic.main", "sqlalchemy.orm"} <= Finder.asked,
                isinstance(row, sqlalchemy.Row),
                flask.templating.Template("{{ x|e }}").render(x=row.sign),
                pydantic.TypeAdapter(int).validate_json("1"),
                requests.compat.chardet.detect("größer als".encode())["encoding"],
            ]
        """,
        "late": """
            import os
            def late():
                os.environ["OTEL_PROPAGATORS"] = "baggage"
                import fastapi, opentelemetry.propagate
                return sorted(opentelemetry.propagate.get_global_textmap().fields)
        """,
    }
    files = {
        "shadow/blinker.py": "class Namespace:\n    def signal(self, name): pass",
        "own/jinja2.py": "MINE = True",
    }
    s = apps(files, **{name: (source, "") for name, source in sources.items()})
    for name, source in sources.items():
        expression = "late()" if name == "late" else "result"
        script = f"{textwrap.dedent(source)}\nprint(repr({expression}))"
        folder = s.call(name, "run", "__import__('os').getcwd()")
        expected = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).strip()
        assert (name, s.call(name, "run", f"repr({expression})")) == (name, expected)
    twice = {name for name in sources if re.search(rf" {name}\[\d+\]: .*starts again", s.log())}
    assert twice == {"variable", "native", "unseen"}
    assert "the app sets PANDAS_FUTURE_INFER_STRING" in s.log()
    assert all(app["restarts"] == 0 and not app["start_error"] for app in s.status()["apps"])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"main.py": "from .x import y\nimport json, missing"}, set()),
        (
            {
                "main.py": "def make():\n    from portal import (\n views)",
                "portal/views.py": "import flask, numpy",
            },
            {"flask"},
        ),
        (
            {
                "main.py": "from a.b import c",
                "a/b.py": "from . import d",
                "a/d.py": "import os, pandas as pd",
            },
            {"pandas"},
        ),
        ({"main.py": "import flask", "flask.py": "import httpx"}, {"httpx"}),
        ({"main.py": "import s3transfer, nest_asyncio, asgiref"}, set()),
        ({"main.py": "import library", "site-packages/library.py": "import sqlalchemy"}, {"sqlalchemy"}),
        (
            {
                "main.py": "import django\nINSTALLED_APPS = ['billing.apps.Billing']",
                "billing/models.py": "import numpy",
            },
            {"django", "numpy"},
        ),
        ({"main.py": "from django.contrib import admin\nadmin.site.site_header = ''"}, {"django"}),
        ({"main.py": "import sentry_sdk, django", "sentry_sdk.py": ""}, set()),
        ({"main.py": "import flask.json as fj, httpx\nsetattr(fj, 'dumps', str)"}, set()),
        ({"main.py": "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport flask, numpy"}, {"flask"}),
    ],
)
def test_an_apps_frameworks_are_found_in_its_source(tmp_path, monkeypatch, files, expected):
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert framework_survey.frameworks_of("main", str(tmp_path)) == expected


@pytest.mark.long
def test_a_recovery_does_not_mix_a_shared_framework_with_its_upgrade(serve, tmp_path):
    def install(version):
        files = {"__init__.py": f"VERSION = {version}", "late.py": f"VERSION = {version}"}
        write(tmp_path / "site-packages/httpx", files)

    install(1)
    (tmp_path / "main.py").write_text(
        "import httpx.late\nresult = [httpx.VERSION, httpx.late.VERSION]" + SERVES_RESULT
    )
    s = serve('[apps.one]\napp = "main:app"\nenv = { PYTHONPATH = "site-packages" }', directory=tmp_path)
    assert (s.call("one", "get"), "httpx" in s.app("one")["shared"]) == ([1, 1], True)
    install(22)
    os.kill(pid := s.app("one")["pid"], signal.SIGKILL)
    s.replaced("one", pid)
    assert s.call("one", "get") == [22, 22]


@pytest.mark.long
def test_a_framework_that_cannot_be_shared_costs_the_others_nothing(serve, tmp_path):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "httpx.py").write_text("import socket\nkept = socket.socket()")
    (tmp_path / "main.py").write_text("import flask, httpx\nresult = 1" + SERVES_RESULT)
    s = serve(f'[apps.one]\napp = "main:app"\nenv = {{ PYTHONPATH = "{libraries}" }}', directory=tmp_path)
    assert (s.call("one", "get"), s.app("one")["shared"]) == (1, ["flask", "pydantic"])
    assert "httpx can't be shared" in s.log()


@pytest.mark.long
def test_an_app_with_nobody_to_share_with_keeps_no_template(apps, tmp_path):
    source = (
        "import flask, subprocess\nresult = subprocess.Popen(['sleep', '60'], start_new_session=True).pid"
    )
    s = apps(east=(source, 'env = { TZ = "Asia/Tokyo" }'), west=(source, 'env = { TZ = "America/Lima" }'))

    def only_workers_and_sentinel():
        with contextlib.suppress(psutil.NoSuchProcess):  # a template has gone since the listing
            return sorted(child.name() for child in s.front.children()) == ["east", "sh", "west"]

    eventually(only_workers_and_sentinel)
    assert s.app("east")["shared"] == []
    first, left = s.app("east")["pid"], s.call("east", "get")
    (tmp_path / "east/main.py").write_text("raise RuntimeError('not deployed')")
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not alive(left))
    left = s.call("east", "get")
    assert alive(left)
    eventually(only_workers_and_sentinel)

    front = s.front
    s.process.send_signal(signal.SIGSTOP)  # so that it does not see the front die
    front.kill()
    s.process.kill()
    eventually(lambda: not alive(left))


def test_an_app_imports_its_own_objects_as_mortal_ones(apps):
    s = apps(one=("import flask, sys\ndef own(): pass\n", ""))
    counts = s.call("one", "run", "[sys.getrefcount(one) for one in (own, flask.Flask, flask.Flask.run)]")
    assert [count > 1 << 30 for count in counts] == [False] + [sys.version_info >= (3, 12)] * 2
