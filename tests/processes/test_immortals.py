"""A template's objects are made immortal, but for those whose end someone could notice."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
MODULE = ROOT / "worker/app_worker/runtime/boot/immortals.py"
PYTHONS = [Path(sys.executable), *sorted(ROOT.glob(".programs/3.*/bin/python"))]

SCRIPT = """
import gc, runpy, sys, weakref
immortalize = runpy.run_path(sys.argv[1])["immortalize"]
ended = []

class Plain:
    def __init__(self, held=None):
        self.held = held

class Finalized:
    def __del__(self):
        ended.append("finalized")

earlier = Plain()
gc.freeze()
import asyncio, decimal, json
def function():
    return "a string that only the code holds"
plain, watched, container, holder = Plain(), Plain(), [], Plain(({"deep": Plain(Finalized())},))
watch = weakref.ref(watched, lambda _: ended.append("watched"))

immortalize()

def is_immortal(one):
    before, more = sys.getrefcount(one), [one] * 3
    return sys.getrefcount(one) == before
lasting = [function, function.__code__, function(), plain, json, vars(json), json.JSONDecoder]
assert list(map(is_immortal, lasting)) == [sys.version_info >= (3, 12)] * len(lasting)
assert not is_immortal(earlier) and not is_immortal(Plain())

container.append(Finalized())
plain.held = Finalized()
del watched, container, holder, plain.held
assert ended == ["watched", "finalized", "finalized", "finalized"], ended

gc.unfreeze()
gc.collect()
assert asyncio.run(asyncio.sleep(0, json.dumps(str(decimal.Decimal(1) / 4)))) == '"0.25"'
"""


@pytest.mark.parametrize("python", PYTHONS, ids=lambda python: python.parent.parent.name)
def test_only_objects_whose_end_nobody_could_notice_are_immortal(python):
    done = subprocess.run([python, "-Ic", SCRIPT, MODULE], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
