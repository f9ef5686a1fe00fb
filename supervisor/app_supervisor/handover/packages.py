"""The supervisor's own packages, as a zip file in memory, from which a recovered front imports them."""

import importlib.util
import io
import sys
import zipfile
from pathlib import Path

PACKAGES = "supervisor's packages"  # the name under which the parent keeps the file

_RECOVER = (
    "import os, sys; "
    f"fd = next(name.rpartition('_')[2] for name, value in os.environ.items() if value == {PACKAGES!r}); "
    "sys.path.insert(0, f'/proc/self/fd/{fd}'); from app_supervisor.cli import main; main()"
)


def recovery_command() -> list[str]:
    """Return a command that runs this release again, whatever is installed by then. It writes nothing."""
    return [sys.executable, "-P", "-c", _RECOVER, *sys.argv[1:]]


def archive() -> bytes:
    with zipfile.ZipFile(contents := io.BytesIO(), "w", strict_timestamps=False) as zipped:
        for package in ("app_supervisor", "app_worker", "app_protos"):
            spec = importlib.util.find_spec(package)
            assert spec and spec.origin
            root = Path(spec.origin).parent
            for file in root.rglob("*"):
                name = file.relative_to(root.parent)
                if "__pycache__" not in name.parts and file.is_file():
                    zipped.write(file, name)
                    # In a zip file, bytecode lies beside its source. Python ignores it if it is stale.
                    if (
                        file.suffix == ".py"
                        and (cached := Path(importlib.util.cache_from_source(file))).exists()
                    ):
                        zipped.write(cached, f"{name}c")
    return contents.getvalue()
