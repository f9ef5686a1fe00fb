"""Note which environment variables a library reads as it is imported."""

import contextlib
import os
from collections.abc import Callable, Iterator

ALL = "*"


@contextlib.contextmanager
def recording(note: Callable[[str], object]) -> Iterator[None]:
    """Call `note` with each name that Python code looks up in `os.environ`, or with ALL if it iterates."""
    plain = type(os.environ)

    class Recording(plain):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            note(name)
            value: str = super().__getitem__(name)
            return value

        def __iter__(self) -> Iterator[str]:
            note(ALL)
            names: Iterator[str] = super().__iter__()
            return names

    os.environ.__class__ = Recording
    try:
        yield
    finally:
        os.environ.__class__ = plain
