"""What a worker inherits, and so which apps can share a template."""

import os
import pwd
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from app_supervisor.config.settings import AppSettings

# Read only as a process or a library starts, so setting one after the fork would do nothing.
_AT_START = (
    *("PYTHON", "LD_", "TZ", "LANG", "LC_", "GRPC_", "PROTOCOL_BUFFERS_", "MALLOC_", "GLIBC_", "OPENSSL_"),
    *("OMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "BLIS_", "POLARS_", "RAYON_", "UV_THREADPOOL_"),
)
_OURS = ("SUPERVISOR_TOKEN", "SUPERVISOR_ADMIN_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_*", "CREDENTIALS_DIRECTORY")
_OUR_INTERPRETER = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_ALWAYS = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ")
_DEFAULTS = {
    # With fork support, a child that the app forks while a channel is live can fail at random.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # uvloop resolves names on half of these threads.
    "UV_THREADPOOL_SIZE": "16",
}


class Recipe(NamedTuple):
    """All that makes one template differ from another."""

    python: str | None
    preload: tuple[str, ...]
    directory: str  # only if a preloaded module lives there
    user: str | None
    pass_env: tuple[str, ...] | None
    env: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, app: AppSettings) -> "Recipe":
        roots = [os.path.join(app.directory, module.partition(".")[0]) for module in app.preload]
        local = any(os.path.exists(f"{root}.py") or os.path.isdir(root) for root in roots)
        env = tuple(sorted(item for item in app.env.items() if item[0].startswith(_AT_START)))
        return cls(app.python, app.preload, app.directory if local else "", app.user, app.pass_env, env)

    @property
    def interpreter(self) -> str:
        return self.python or sys.executable

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        hidden = _OURS + _OUR_INTERPRETER if self.python else _OURS
        passed = ("*",) if self.pass_env is None else _ALWAYS + self.pass_env
        env = {
            name: value
            for name, value in inherited.items()
            if _among(name, passed) and not _among(name, hidden)
        }
        if self.user:
            env.update(HOME=pwd.getpwnam(self.user).pw_dir, USER=self.user, LOGNAME=self.user)
        return _DEFAULTS | env | dict(self.env)


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
