"""Tell the app's own files from those of the standard library, installed packages and the runtime."""

import os
import re

RUNTIME = __file__.rpartition("/app_worker/")[0]  # holds app_worker
STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")


def is_own(path: str) -> bool:
    return not (_INSTALLED.search(path) or f"{path}/".startswith((f"{STANDARD_LIBRARY}/", f"{RUNTIME}/")))
