"""A template's half of sharing: import frameworks, record what that depended on, and hide them."""

import builtins
import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader

from app_protos.process.shared_frameworks import FRAMEWORKS, TRACING
from app_worker.runtime.patches.imports import env_reads
from app_worker.runtime.patches.imports.import_records import top_name
from app_worker.runtime.patches.imports.sharing import SharedPackage, early_finders, shared, stamp

# What any import may use without naming it.
_USED_BY_ALL = ((builtins, "__import__"), (builtins, "open"), (logging, "_loggerClass"))
# The modules whose import hooks leave frameworks alone.
_PLAIN_HOOKS = (
    "_frozen_importlib",
    "_frozen_importlib_external",
    "zipimport",
    "_distutils_hack",
    "_virtualenv",
)


def is_possible() -> bool:
    """False if the interpreter starts with an import hook, which an app could then change unseen."""
    hooks = [*early_finders(), *sys.path_hooks[:2]]
    return all(getattr(hook, "__module__", "") in _PLAIN_HOOKS for hook in hooks)


@contextlib.contextmanager
def importing_frameworks() -> Iterator[None]:
    """Wrap a template's calls of `import_framework`, and hide the packages afterwards.

    A template that is forked from this one may use this again, to add more.
    """
    for package in shared.packages.values():
        sys.modules.update(package.modules)
    shared.hidden.clear()
    yield
    shared.modules = {name: module for name, module in sys.modules.items() if "." not in name}
    for name in [name for name in sys.modules if top_name(name) in shared.packages]:
        module = shared.packages[top_name(name)].modules[name] = sys.modules.pop(name)
        if isinstance(loader := getattr(module, "__dict__", {}).get("__loader__"), ExtensionFileLoader):
            shared.compiled.add(loader.path)
    for name, logger in logging.root.manager.loggerDict.items():
        if top_name(name) in shared.packages and isinstance(logger, logging.Logger):
            shared.packages[top_name(name)].loggers.append(logger)
    shared.hidden = set(shared.packages)
    for package in shared.packages.values():  # one framework may have set a name that another uses
        package.values.remember()
        package.later_values.remember()
    sys.meta_path[:] = [shared, *(finder for finder in sys.meta_path if finder is not shared)]
    shared.environment, shared.path = dict(os.environ), set(sys.path)
    shared.finders, shared.path_hooks = early_finders(), list(sys.path_hooks)


def import_framework(name: str) -> None:
    """Import a framework, and record what each package that this loads depends on."""
    before = set(sys.modules)
    read: set[str] = set()  # environment variables
    read_later: set[str] = set()
    with env_reads.recording(read.add), shared.imports.recording():
        importlib.import_module(name)
        with env_reads.recording(read_later.add):
            for module in (FRAMEWORKS | TRACING)[name]:
                with contextlib.suppress(ImportError):  # another release may lack it
                    importlib.import_module(module)
            if name == "pydantic":
                warm_up_pydantic()
    _record_dependencies(name, set(sys.modules) - before, read, read_later)


def _record_dependencies(name: str, added: set[str], read: set[str], read_later: set[str]) -> None:
    """Note what the modules `added` by one framework imported, took from others, and read."""
    imports = shared.imports
    new = set(filter(_can_hide, added))
    for top in new:
        file = vars(sys.modules[top]).get("__file__")
        shared.packages[top] = SharedPackage(file, stamp(file or ""))
        shared.packages[top].eager = imports.loaded_with(top)
        shared.packages[top].values.add(top, _USED_BY_ALL)
    for top in {name, *map(top_name, added)} & shared.packages.keys():
        shared.packages[top].variables |= {variable: os.environ.get(variable) for variable in read}
    for module in added:
        if package := shared.packages.get(top := top_name(module)):
            package.imports.update(map(top_name, imports.targets[module]))
            used = imports.used_by(module, in_functions=True)
            package.values.add(module, (one for one in used if top_name(one[0].__name__) != top))
            if module not in package.eager:
                package.later_values.add(module, imports.used_by(module, in_functions=False))
    if package := shared.packages.get(name):
        package.imports |= new  # some were imported by native code or by name, which leaves no record
        package.later_variables = {variable: os.environ.get(variable) for variable in read_later}


def _can_hide(name: str) -> bool:
    """Whether `name` is a top-level module that is neither standard nor a lone extension module."""
    if "." in name or name in sys.stdlib_module_names:
        return False
    contents = getattr(sys.modules[name], "__dict__", {})
    return "__path__" in contents or str(contents.get("__file__")).endswith(".py")


def warm_up_pydantic() -> None:
    """pydantic imports most of itself only when it is first used, as typed handlers do."""
    with contextlib.suppress(ImportError):
        from pydantic import BaseModel, TypeAdapter

        class Sample(BaseModel):
            values: dict[str, list[float]]

        TypeAdapter(list[Sample])
