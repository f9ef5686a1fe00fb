"""Read what arguments an app's callable takes."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(func: Callable[..., Any]) -> inspect.Signature:
    """Its annotations need not resolve, since they may name what is imported only under `TYPE_CHECKING`."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(func, annotation_format=Format.FORWARDREF)
    return inspect.signature(func)
