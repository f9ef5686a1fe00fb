"""The front's handle on one run of a program. It is used once, and killing it twice is safe."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import anyio
from anyio import to_thread

from app_protos.errors import printable, shorten
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.code import Code
from app_supervisor.text.masking import mask

if TYPE_CHECKING:  # it needs Linux, and `supervisor dev` imports this module
    from app_supervisor.processes.children.children import Children

OnLine = Callable[[str], object]

_LAST_LINES = 20


class Program:
    def __init__(
        self, children: "Children", user: str | None, code: Code, logged: bool, on_line: OnLine | None
    ) -> None:
        self.code = code
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._children = children
        self._logged = logged
        self._on_line = on_line
        self.child = children.new(user, forked=False, output_log=self)
        self.exited, self.gone = self.child.exited, self.child.gone

    @property
    def pid(self) -> int:
        return self.child.pid

    @property
    def memory(self) -> int:
        """Bytes of the program and its descendants, as last measured."""
        return self.child.memory

    @property
    def cpu_total(self) -> float:
        return self.child.cpu_total

    def signal(self, number: int) -> None:
        """Signal the program alone, and none of its descendants."""
        self.child.signal(number)

    def kill(self) -> None:
        """Kill the program. Its descendants follow, as after any exit."""
        self.child.kill()

    async def finish(self) -> int:
        """Wait until it is `gone`, and return its exit code. Cancelling this kills it, and still waits."""
        try:
            await asyncio.wait([self.gone])
        except asyncio.CancelledError:
            await self.end()
            raise
        return self.exited.result()

    async def end(self) -> None:
        """Kill it, and wait until it is `gone`, even if cancelled."""
        self.kill()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self.gone])

    async def pids(self) -> list[int]:
        """The living processes of its tree, with the program first."""
        pids = await to_thread.run_sync(self._children.living_in_tree, self.child)
        return sorted(pids, key=lambda pid: (pid != self.pid, pid))

    def add(self, level: str, app: str, pid: int, call_id: str, message: str, /) -> None:
        """Take one line of its output."""
        if self._logged:
            self._children.output_log.add(level, app, pid, call_id, message)
        line = mask(printable(message))
        self.last_lines.append(shorten(line, 500))
        if self._on_line:
            self._on_line(line)


class RunProgram(Protocol):
    async def __call__(
        self,
        name: str,
        settings: AppSettings,
        words: Sequence[str],
        code: Code,
        *,
        env: Mapping[str, str] = {},
        on_line: OnLine | None = None,
        logged: bool = True,
    ) -> Program:
        """Return once `words` is running in the app's environment, or raise StartError.

        `env` adds variables. Each line of output goes to `on_line`, and to the app's log if `logged`.
        If this raises or is cancelled, the process is gone first.
        """
