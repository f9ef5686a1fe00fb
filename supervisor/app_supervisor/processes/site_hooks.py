"""Tell whether an interpreter runs someone's code as it starts, as auto-instrumentation has it do."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# The .pth files of packaging tools, which only help to find modules.
_ONLY_FINDS = re.compile(r"distutils-precedence|_virtualenv|_+editable_.*|.*-nspkg")


def has_site_hooks(interpreter: str, python_path: str, directory: str) -> bool:
    """Whether it has a `sitecustomize` or a .pth file with code. `python_path` starts at `directory`."""
    installed = list(Path(interpreter).parent.parent.glob("lib/python3*/site-packages"))
    with contextlib.suppress(OSError):
        folders = [*installed, *(Path(directory, one) for one in python_path.split(":") if python_path)]
        return any(_customizers(folders)) or any(map(_has_code, _pth_files(installed)))
    return False


def _customizers(folders: list[Path]) -> Iterator[bool]:
    for name in ("sitecustomize", "usercustomize"):
        yield from ((folder / file).exists() for folder in folders for file in (name, f"{name}.py"))


def _pth_files(folders: list[Path]) -> Iterator[Path]:
    return (file for one in folders for file in one.glob("*.pth") if not _ONLY_FINDS.fullmatch(file.stem))


def _has_code(file: Path) -> bool:
    return bool(re.search(rb"(?m)^import\s", file.read_bytes()))
