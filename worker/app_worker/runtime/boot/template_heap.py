"""Prepare a template's heap, so that its forks copy as few of its pages as they can.

Any write to a shared page makes the kernel copy all of it for the worker. Emptying the method cache and
filling the gaps each save a FastAPI worker about 0.3 MB.
"""

import ctypes
import gc
import itertools
import sys

# Python's own allocator has a list of gaps for each of these sizes. malloc serves larger objects.
_SIZES = {"PyObject_Malloc": range(16, 513, 16), "PyMem_RawMalloc": (528, 24)}
_BATCH_BYTES = 32 << 10
_MOST_BATCHES = 64  # for one size, in case the allocator is of another kind
_PAGE = 4096


def freeze() -> None:
    """Call this last, just before the template starts to fork."""
    # Empty the method cache. Otherwise a worker's first lookups would evict the template's entries, and so
    # write to the reference count of each name in them.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    for name, sizes in _SIZES.items():
        for size in sizes:
            _fill_gaps(name, size)
    gc.freeze()  # otherwise each worker's collector would write to every object


def _fill_gaps(allocator: str, size: int) -> None:
    """Allocate blocks of `size`, and never free them, until they come packed together on unused pages.

    Imports leave small gaps all over the heap. A worker would scatter its new objects among them, and so copy
    many pages.
    """
    allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)((allocator, ctypes.pythonapi))
    for _ in range(_MOST_BATCHES):
        pages = {address // _PAGE for address in map(allocate, itertools.repeat(size, _BATCH_BYTES // size))}
        if len(pages) <= 1.5 * _BATCH_BYTES / _PAGE + 1:
            return
