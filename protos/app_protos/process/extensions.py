"""Import a compiled module a second time in one process, with no state in common with the first."""

import os
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from app_protos.process.memory_files import memory_file


class CopyLoader(ExtensionFileLoader):
    """Loads a copy of the file, since the system loads any one file only once.

    The copy is in memory, so it also works for a file on a `noexec` mount.
    """

    copies = 0

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with open(memory_file(spec.name), "wb") as copy:
            copy.write(Path(self.path).read_bytes())
            copy.flush()
            # The system knows a library by its path too, and descriptors are reused, so vary the spelling.
            CopyLoader.copies += 1
            path = f"/proc/{os.getpid()}/fd{'/' * CopyLoader.copies}{copy.fileno()}"
            module = super().create_module(ModuleSpec(spec.name, self, origin=path))
        module.__file__ = self.path
        return module
