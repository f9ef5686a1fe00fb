"""Tell the app's code from its libraries', in a stack."""

import re

from app_protos.blame import is_suspect
from app_worker.runtime.diagnostics.backtraces import Backtrace


class OwnCode:
    def __init__(self, directory: str, app: str) -> None:
        """`app` is its "module:name"."""
        self.directory = directory
        self._package = re.compile(rf"-packages/{re.escape(re.split('[.:]', app)[0])}(/|\.py$)")

    def has_file(self, file: str) -> bool:
        """Whether the file is the app's: it is not installed, or is in the package that holds the app.

        This is wider than `is_in_folder`, which only chooses a line to show. Code that the app imports from
        elsewhere can hold its locks too.
        """
        return is_suspect(file) and ("-packages/" not in file or bool(self._package.search(file)))

    def lines_in(self, backtrace: Backtrace) -> Backtrace:
        return tuple(line for line in backtrace if self.has_file(line[0].co_filename))
