"""An app's virtualenv needs nothing of ours, and the app sees nothing of what its worker borrows."""

import json
import os
import subprocess
import venv

from google.protobuf.wrappers_pb2 import StringValue

SITE = """
import importlib.metadata, importlib.util, json, multiprocessing, sys
from app_worker import App, run_in_process

def seen():
    found = {"loaded": [name for name in sys.modules if name.startswith(("google.", "ngh2"))]}
    for name in ("google.protobuf", "google.cloud", "ngh2"):
        try:
            found[name] = importlib.import_module(name).__file__
        except ImportError as error:
            found[name] = str(error)
    return found | {"installed": [one.name for one in importlib.metadata.distributions()]}

def site(environ, start_response):
    start_response("200 OK", [])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [json.dumps([seen(), pool.apply(seen)]).encode()]

app = App(wsgi=site)

@app.handler
async def upper(request: bytes) -> bytes:
    return await run_in_process(bytes.upper, request)
"""


def test_an_empty_virtualenv_serves_and_stays_empty(serve, tmp_path):
    (tmp_path / "main.py").write_text(SITE)
    tables, expected = "", {}
    for name, files in {"empty": [], "cloud": ["cloud"], "old": ["cloud", "protobuf"]}.items():
        venv.create(tmp_path / name, symlinks=True)
        (installed,) = (tmp_path / name).glob("lib/*/site-packages")
        for file in files:
            (installed / "google").mkdir(exist_ok=True)
            (installed / f"google/{file}.py").write_text("__version__ = '3.20.3'")
        if name == "old":  # which, like protobuf 3, has its namespace made as the interpreter starts
            (installed / "protobuf-nspkg.pth").write_text("import google")
        python = tmp_path / name / "bin/python"
        tables += f'[apps.{name}]\napp = "main:app"\npython = "{python}"\n'
        alone = SITE.replace("from app_worker import App, run_in_process", "").partition("def site")[0]
        expected[name] = json.loads(
            subprocess.check_output([python, "-Ic", f"{alone}print(json.dumps(seen()))"])
        )
    s = serve(tables, directory=tmp_path)
    for name, plain in expected.items():
        assert s.http.get(f"/{name}/").json() == [plain, plain]
        assert s.call(name, "upper", large := os.urandom(1 << 20)) == large.upper()
    assert expected["empty"]["google.protobuf"] == "No module named 'google'"


CHOOSES = """
import os
os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "{implementation}"
from google.protobuf.internal import api_implementation
from google.protobuf.wrappers_pb2 import StringValue
from app_supervisor import Client
from app_worker import App
app = App()

@app.handler
def describe(request: StringValue) -> StringValue:
    return StringValue(value=request.value + api_implementation.Type())

@app.handler
def call_other(address: str) -> str:
    with Client(address) as client:
        return client.call("upb", "describe", StringValue(value="by "), response_type=StringValue).value
"""


def test_an_app_configures_its_own_protobuf_even_if_that_is_the_supervisors(serve, tmp_path):
    tables = ""
    for name in ("python", "upb"):
        (tmp_path / f"on_{name}.py").write_text(CHOOSES.format(implementation=name))
        tables += f'[apps.{name}]\napp = "on_{name}:app"\n'
    s = serve(tables, directory=tmp_path)
    for name in ("python", "upb"):
        assert s.call(name, "describe", StringValue(), response_type=StringValue).value == name
        assert s.call(name, "call_other", s.listeners["grpc"]) == "by upb"
