"""The libraries that the supervisor lends to workers, so that an app's virtualenv needs nothing of ours.

Only our own modules ever hold them. They are out of `sys.modules` and off `sys.path` whenever an app's code
runs, so the app finds its own release of each, or none. Our messages are therefore not instances of the
app's `Message`, and code that handles an app's messages must import the app's protobuf, when it needs it.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from app_protos.process.extensions import CopyLoader

PACKAGES = ("google.protobuf", "google._upb", "ngh2")
# Where the front puts them, within its workers' copy of this package. No other copy has this folder.
FOLDER = Path(__file__).parent.with_name("lent-packages")

_TOP_NAMES = {name.partition(".")[0] for name in PACKAGES}
_IMPLEMENTATION = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"  # meant for the app's protobuf


class _Finder:
    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not _is_lent(name):
            return None
        if not (spec := PathFinder.find_spec(name, path or self._folders)):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # or the app's would be found
        if spec.submodule_search_locations:  # a namespace package would otherwise follow `sys.path`
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        if isinstance(spec.loader, ExtensionFileLoader):  # the app may import the very same file
            spec.loader = CopyLoader(name, spec.loader.path)
        return spec


@contextlib.contextmanager
def visible(folders: Sequence[str] = (str(FOLDER),)) -> Iterator[None]:
    """Within the block, an import of one of the libraries makes a private copy of it, from `folders`."""
    theirs = _unload()  # a .pth file or `sitecustomize` may have imported them already
    implementation = os.environ.pop(_IMPLEMENTATION, None)
    sys.meta_path.insert(0, finder := _Finder(folders))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if implementation is not None:
            os.environ[_IMPLEMENTATION] = implementation
        _unload()
        sys.modules.update(theirs)


def import_messages() -> None:
    """Import all of our generated modules now, since a later import would find the app's protobuf."""
    with visible():
        for file in sorted(FOLDER.parent.glob("*_pb2.py")):
            importlib.import_module(f"app_protos.{file.stem}")


def _is_lent(module: str) -> bool:
    return module.partition(".")[0] in _TOP_NAMES


def _unload() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_lent(name)}
