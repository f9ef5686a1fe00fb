"""Tell whether an interpreter runs someone's code as it starts, as auto-instrumentation has it do."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from app_supervisor.processes.templates.recipe import Recipe

# The .pth files of packaging tools, which only help to find modules.
_ONLY_FINDS = re.compile(r"distutils-precedence|_virtualenv|_+editable_.*|.*-nspkg")


def has_site_hooks(recipe: Recipe, inherited: Mapping[str, str]) -> bool:
    """Whether its interpreter has a `sitecustomize`, or a .pth file with code."""
    installed = list(Path(recipe.interpreter).parent.parent.glob("lib/python3*/site-packages"))
    added = filter(None, recipe.environment(inherited).get("PYTHONPATH", "").split(":"))
    with contextlib.suppress(PermissionError, FileNotFoundError):
        folders = [*installed, *(Path(recipe.directory, one) for one in added)]
        return any(_customizers(folders)) or any(map(_has_code, _pth_files(installed)))
    return False


def _customizers(folders: list[Path]) -> Iterator[bool]:
    for name in ("sitecustomize", "usercustomize"):
        yield from ((folder / file).exists() for folder in folders for file in (name, f"{name}.py"))


def _pth_files(folders: list[Path]) -> Iterator[Path]:
    return (file for one in folders for file in one.glob("*.pth") if not _ONLY_FINDS.fullmatch(file.stem))


def _has_code(file: Path) -> bool:
    return bool(re.search(rb"(?m)^import\s", file.read_bytes()))
