"""The oldest release of every dependency that pyproject.toml declares, all at once."""

import itertools
import re
import tomllib

from programs import sh, virtualenv

from harness import ROOT

# Between them, these make the product use each dependency.
TESTS = [
    "tests/test_examples.py",
    "tests/test_access.py",
    "tests/test_asgi.py",
    "tests/test_operating.py",
    "tests/integration/test_activities.py",
    "tests/integration/test_temporal.py::test_payloads_and_errors",
    "tests/integration/test_watching.py",
]


def test_the_oldest_declared_releases_pass_the_tests(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    oldest = ["==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()) for requirement in declared]
    python = virtualenv(tmp_path / "venv")
    sh(python, "-m", "pip", "install", "-q", "-r", "requirements-dev.txt", *oldest, cwd=ROOT)
    sh(python, "-m", "pytest", "-q", "-o", "addopts=", *TESTS, cwd=ROOT)
