"""Find the cases that modules define."""

from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


def cases_in(base: type[T], *modules: ModuleType) -> dict[str, type[T]]:
    """The subclasses of `base`, by name. One whose name starts with `_` only serves to build others."""
    return {
        name: found
        for module in modules
        for name, found in vars(module).items()
        if isinstance(found, type) and issubclass(found, base) and found is not base and name[0] != "_"
    }
