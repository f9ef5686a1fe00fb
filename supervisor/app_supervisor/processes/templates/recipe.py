"""What a template is started with, and so which apps can share one."""

import os
import pwd
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from app_protos.process.shared_frameworks import NUMERIC_VARIABLES
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.code import Code, Location
from app_supervisor.processes.environment import passed_on

# Native code reads these as a process or a library starts, so setting one after the fork would do nothing.
_AT_START = (
    *("PYTHON", "LD_", "TZ", "LANG", "LC_", "GRPC_", "PROTOCOL_BUFFERS_", "MALLOC_", "GLIBC_", "OPENSSL_"),
    *("POLARS_", "RAYON_", "UV_THREADPOOL_", "CUDA_", "TF_", "TORCH_", "PYTORCH_", "XLA_"),
    *NUMERIC_VARIABLES,
)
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
    user: str | None
    pass_env: tuple[str, ...] | None
    cpus: tuple[int, ...] | None  # libraries size their thread pools by it as they load
    loop: str
    env: tuple[tuple[str, str], ...]  # those of the app's variables that must be set before the fork
    directory: str  # its working directory; empty unless `preload` or `env` refers to something there
    holds_own_code: bool  # a preloaded module lives in that directory

    @classmethod
    def of(cls, app: AppSettings, code: Code | None, reads: Collection[str] = ()) -> "Recipe":
        """`reads` are the variables that its libraries read as they load, with "*" for all."""
        directory = code.directory if code else app.directory
        env = {
            name: value
            for name, value in sorted(app.env.items())
            if name.startswith(_AT_START) or name in reads or "*" in reads
        }
        preload = app.preload or ()
        own = any(_lives_in(directory, module, code) for module in preload)
        if not own and not any(_has_relative_path(directory, *item) for item in env.items()):
            directory = ""
        directory = directory and os.path.realpath(directory)
        python = app.python and (code.location if code else Location.of(app.directory)).resolve(app.python)
        return cls(
            python, preload, app.user, app.pass_env, app.cpus, app.loop, (*env.items(),), directory, own
        )

    @property
    def interpreter(self) -> str:
        return self.python or sys.executable

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return _DEFAULTS | passed_on(inherited, self.python, self.pass_env, self.user) | dict(self.env)

    def spawn_options(self, inherited: Mapping[str, str]) -> dict[str, Any]:
        """The arguments for `Popen` that give a base template its folder, variables and user."""
        options: dict[str, Any] = {"env": self.environment(inherited)}
        if os.path.isdir(self.directory):
            options["cwd"] = self.directory
        if self.user and (user := pwd.getpwnam(self.user)).pw_uid != os.geteuid():
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            options.update(user=user.pw_uid, group=user.pw_gid, extra_groups=groups)
        return options


def _lives_in(directory: str, module: str, code: Code | None) -> bool:
    root = os.path.join(directory, module.partition(".")[0])
    if code and any(path == f"{root}.py" or path.startswith(f"{root}/") for path in code.files()):
        return True
    return os.path.exists(f"{root}.py") or os.path.isdir(root)


def _has_relative_path(directory: str, name: str, value: str) -> bool:
    """Whether a variable holds a relative path, as in PYTHONPATH = "src".

    A variable whose name does not suggest a path counts only if that path exists.
    """
    relative = [part for part in value.split(os.pathsep) if not os.path.isabs(part)]
    if relative and name.endswith(("PATH", "DIR", "PREFIX")):
        return True
    return any(part and os.path.exists(os.path.join(directory, part)) for part in relative)
