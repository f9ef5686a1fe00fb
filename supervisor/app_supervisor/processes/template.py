"""The front's handle on one template. Requests go one at a time."""

import asyncio
import contextlib
import json
import os
import pwd
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from app_supervisor.processes import StartError
from app_supervisor.processes.environment import Recipe
from app_supervisor.processes.output import Output
from app_supervisor.processes.reaper import Reaper
from app_supervisor.processes.worker import describe_exit


class Template:
    def __init__(
        self,
        recipe: Recipe,
        boot: Path,
        inherited: Mapping[str, str],
        setup: dict[str, Any],
        reaper: Reaper,
        output: Output,
    ) -> None:
        self.recipe = recipe
        self.current_at = monotonic()  # when its files were last known to be those on disk
        self.failure = ""  # why it is of no more use
        self._setup: dict[str, Any] | None = setup | {
            "preload": recipe.preload,
            "directory": recipe.directory,
        }
        self._lock = asyncio.Lock()
        self._output = output
        self._exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        try:
            self._process = subprocess.Popen(
                [recipe.interpreter, boot, str(theirs.fileno())],
                env=recipe.environment(inherited),
                stdin=subprocess.DEVNULL,
                stdout=output.write_end,
                stderr=output.write_end,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which then drains
                **_as_user(recipe.user),
            )
        except OSError as error:
            self._control.close()
            who = f" as user {recipe.user}" if recipe.user else ""
            raise StartError(f"can't run {recipe.interpreter}{who}: {error.strerror}") from None
        finally:
            theirs.close()
            os.close(output.write_end)
        self.pid = output.pid = self._process.pid
        reaper.watch(self.pid, self.current_at, self._on_exit)

    async def is_current(self, as_of: float, seconds: float) -> bool:
        async with self._lock:
            if not self.failure and self.current_at < as_of:
                asked = monotonic()
                with contextlib.suppress(StartError):
                    if (await self._exchange({}, (), seconds))["stale"]:
                        self.retire("its libraries changed")
                self.current_at = asked
            return not self.failure

    async def fork(self, token: str, mark: int, fds: Sequence[int], seconds: float) -> int:
        """Not to be cancelled, or the next request would get this one's reply."""
        async with self._lock:
            pid: int = (await self._exchange({"token": token, "mark": mark}, fds, seconds))["pid"]
        if not pid:
            raise StartError("the system refused to fork: it is out of memory, or at its limit of processes")
        return pid

    def retire(self, why: str) -> None:
        """By SIGKILL: it would take the end of its socket to mean that the front had died."""
        self.failure = self.failure or why
        if not self._exited.done():
            os.killpg(self.pid, signal.SIGKILL)

    async def _exchange(self, request: dict[str, Any], fds: Sequence[int], seconds: float) -> dict[str, Any]:
        if setup := self._setup:
            self._setup = None
            await self._exchange(setup, (), seconds)
        if self.failure:
            raise StartError(self.failure)
        reply = b""
        try:
            async with asyncio.timeout(seconds):
                with contextlib.suppress(ConnectionError):  # it may have said why before it went
                    socket.send_fds(self._control, [json.dumps(request).encode()], fds)
                reply = await self._receive()
                if not reply:
                    self.retire(
                        f"the template {describe_exit(await asyncio.shield(self._exited))}; see the log"
                    )
        except TimeoutError:
            self.retire(
                f"the template did not answer within the start_timeout of {seconds:g} s; check `preload`"
            )
        answer: dict[str, Any] = json.loads(reply or "{}")
        if "error" in answer:
            self.retire(answer["error"])
        if self.failure and "pid" not in answer:
            raise StartError(self.failure)
        return answer

    async def _receive(self) -> bytes:
        loop = asyncio.get_running_loop()
        try:
            return await loop.sock_recv(self._control, 1 << 18)
        except ConnectionResetError:  # it left our request unread; its last words come next
            return await loop.sock_recv(self._control, 1 << 18)

    def _on_exit(self, code: int) -> None:
        self._process.returncode = code  # or Popen would wait for a pid that is no longer its
        self._exited.set_result(code)
        self._output.close()
        self._closing = asyncio.ensure_future(self._close(code))

    async def _close(self, code: int) -> None:
        async with self._lock:
            self.failure = self.failure or f"the template {describe_exit(code)}; see the log"
            self._control.close()


def _as_user(name: str | None) -> dict[str, Any]:
    user = pwd.getpwnam(name) if name else None
    if user is None or user.pw_uid == os.geteuid():
        return {}
    return {
        "user": user.pw_uid,
        "group": user.pw_gid,
        "extra_groups": os.getgrouplist(user.pw_name, user.pw_gid),
    }
