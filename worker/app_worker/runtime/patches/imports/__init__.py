"""Two features that patch the import system. The rest of the runtime uses only the names exported here.

- Pinning: a new worker runs the code of its deploy, whatever is on disk now. Start at `pinning.py`.
- Sharing: a template imports frameworks once for many apps. Start at `sharing.py`.
"""

import contextlib
import sys
from collections.abc import Iterator

from app_worker.runtime.patches.imports import framework_imports, framework_survey, pinning, sharing
from app_worker.runtime.patches.imports.env_reads import recording as recording_env_reads
from app_worker.runtime.patches.imports.framework_imports import (
    import_framework,
    importing_frameworks,
    warm_up_pydantic,
)
from app_worker.runtime.patches.imports.own_files import RUNTIME
from app_worker.runtime.patches.imports.pin_index import is_pinned, own_modules
from app_worker.runtime.patches.imports.pinning import resume as resume_pinning
from app_worker.runtime.patches.imports.pinning import use as use_pin_file
from app_worker.runtime.patches.imports.pinning import use_parents_file as use_parents_pin_file
from app_worker.runtime.patches.imports.sharing import find_module, stamp

__all__ = [
    "RUNTIME",
    "find_module",
    "frameworks_to_share",
    "import_framework",
    "importing_app",
    "importing_frameworks",
    "importing_preloads",
    "library_stamps",
    "own_modules",
    "recording_env_reads",
    "resume_pinning",
    "stamp",
    "use_parents_pin_file",
    "use_pin_file",
    "warm_up_pydantic",
]

importing_preloads = pinning.starting


@contextlib.contextmanager
def importing_app(pinned: bool) -> Iterator[None]:
    """Wrap an app's import. `pinned` means that it must find the code that its deploy started with."""
    with pinning.starting(pinned), sharing.loading_app(pinned):
        yield


def frameworks_to_share(module: str, directory: str, traced: bool) -> list[str]:
    """The frameworks that a template should import for the app in `module`."""
    if not framework_imports.is_possible():
        return []
    return list(framework_survey.frameworks_of(module, directory, traced))


def library_stamps() -> dict[str, object]:
    """Stamp the loaded libraries' files and the package folders. If one changes, the template is stale."""
    folders = [path for path in sys.path if path.endswith("-packages")]
    # Avoid getattr, which would make a lazy module import itself.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    modules = [
        path
        for path in files
        if isinstance(path, str) and not is_pinned(path) and not path.startswith(RUNTIME)
    ]
    return {path: stamp(path) for path in modules + folders}
