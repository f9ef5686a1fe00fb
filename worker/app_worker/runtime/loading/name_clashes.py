"""Let an app's module have the name of one that the worker had already imported, such as `resource`."""

import os
import sys
from collections.abc import Iterator

from app_worker.runtime.patches.imports import pin_index

# The names that an app's module can't take over. Other Python servers also import these before any app, so no
# working app relies on a module of its own with such a name.
_RESERVED = frozenset(
    """
    abc array ast asyncio base64 binascii bisect bz2 calendar codecs collections concurrent configparser
    contextlib contextvars copy copyreg datetime dis email encodings enum fcntl fnmatch functools genericpath
    gettext heapq http importlib inspect io ipaddress json keyword linecache locale logging lzma math
    multiprocessing ntpath opcode operator os pathlib pickle platform posixpath queue quopri random re reprlib
    select selectors shlex shutil signal site socket socketserver ssl stat string struct subprocess tempfile
    textwrap threading token tokenize traceback types typing urllib uuid warnings weakref zipimport zlib
    __main__ app_protos app_worker
    """.split()  # noqa: SIM905
).union(sys.builtin_module_names)


def unload_clashing_modules() -> None:
    """Remove from `sys.modules` each module that has the name of one of the app's.

    The runtime goes on using its own references to them.
    """
    if names := set(shadowed_modules()) - _RESERVED:
        for module in [module for module in sys.modules if module.partition(".")[0] in names]:
            del sys.modules[module]


def shadowed_modules() -> Iterator[str]:
    """The names of the app's modules that can't be imported, because another of that name has been."""
    seen = set()
    for folder, name in pin_index.own_modules():
        if name in sys.modules and name not in seen:
            seen.add(name)
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if not file.startswith(os.path.join(folder, name)):
                yield name
