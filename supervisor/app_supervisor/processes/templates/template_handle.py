"""The front's handle on one template. Each request is one JSON message, and gets one reply."""

import asyncio
import contextlib
import json
import logging
import os
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from time import monotonic
from typing import Any

from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.children import memory
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.children import Children
from app_supervisor.processes.code import Code
from app_supervisor.processes.templates.recipe import Recipe

log = logging.getLogger("app_supervisor")

Message = dict[str, Any]

_SCRIPT = "app_worker/runtime/boot/script.py"


class TemplateStage(Enum):
    """How far a template's set-up got. It stays as it is when the template fails."""

    GATHERING = auto()  # it has not been told its frameworks yet, so more can be added
    IMPORTING = auto()
    READY = auto()


class TemplateHandle:
    """A base has no `parent`, a preloaded app's template has an `app`, and the others have frameworks."""

    def __init__(
        self, children: Children, recipe: Recipe, parent: "TemplateHandle | None", code: Code | None, app: str
    ) -> None:
        loop = asyncio.get_running_loop()
        self.child = children.new(recipe.user, forked=bool(parent))
        self.gone = self.child.gone
        self.recipe = recipe
        self.parent = parent  # the template that forked it
        self.base: TemplateHandle = parent.base if parent else self
        self.frameworks: frozenset[str] = parent.frameworks if parent else frozenset()
        self.stage = TemplateStage.GATHERING if parent and not app else TemplateStage.IMPORTING
        self.unshareable: set[str] = set()  # on a base template: the frameworks that failed to import
        self.code = code  # if it holds modules of an app's own
        self.app = self.child.output.app = app
        self.failure = ""  # why it is of no more use
        self.reads: frozenset[str] = frozenset()  # the variables that its libraries read as they loaded
        self.users = 0  # starts in progress, and workers that are not yet closed
        self.superseded = False  # a later deploy of its app has started
        self._unused = asyncio.Event()
        self._unused.set()
        self.setup_ended: asyncio.Future[None] = loop.create_future()  # it is ready, or has failed
        self._children = children
        self._current_at = monotonic()  # when its libraries were last known to be those on disk
        self._lock = asyncio.Lock()  # keeps the socket's buffer from filling
        self._replies: deque[asyncio.Future[Message]] = deque()
        loop.add_reader(self.child.channel.fileno(), self._receive)
        self.child.exited.add_done_callback(self._on_exit)

    async def run(self, setup: Message, seconds: float | None) -> None:
        """Run it until it is `gone`. `seconds` bounds its set-up, which may outlive the start that asked."""
        with contextlib.ExitStack() as resources:
            try:
                await self._children.start(self.child, self._make_process)
                fds = [resources.enter_context(self.code.opened())] if self.code else []
                if self.recipe.cpus:
                    os.sched_setaffinity(self.child.pid, self.recipe.cpus)
                async with asyncio.timeout(seconds):
                    await self._set_up(setup, fds)
            except TimeoutError:
                self.retire(f"the template did not start within {seconds:g} s; check `preload`")
            except (StartError, OSError) as error:
                self.retire(str(error))
            self.setup_ended.set_result(None)
            await asyncio.wait([self.child.exited])
            if self.app:  # its workers may use the files and processes that the app's import made
                await self._unused.wait()
            await self._children.clear_up(self.child)
        self.code = None  # or the tree's weak table, by code, would keep its own key alive

    async def _make_process(self) -> int:
        child, recipe = self.child, self.recipe
        if self.parent:
            return await self.parent.fork(child)
        words = [recipe.interpreter, str(self._children.runtime / _SCRIPT), str(child.far_end)]
        try:
            options = recipe.spawn_options(self._children.inherited)
            return await child.spawn(words, pass_fds=[child.far_end], **options)
        except OSError as error:
            who = f" as user {recipe.user}" if recipe.user else ""
            raise StartError(f"can't run {recipe.interpreter}{who}: {error.strerror}") from None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the template from being retired as unwanted, for the length of the block."""
        self.users += 1
        self._unused.clear()
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self._unused.set()
                if self.superseded:
                    self.retire()

    async def _set_up(self, setup: Message, fds: Sequence[int]) -> None:
        """Have it import what `setup` names."""
        if self.parent and self.stage is TemplateStage.GATHERING:
            self.frameworks |= self.parent.frameworks  # which may have gathered more meanwhile
            self.stage, setup["frameworks"] = TemplateStage.IMPORTING, sorted(self.frameworks)
        reply = await self._ask(setup, fds)
        self.reads = frozenset(reply.get("reads", ()))
        if "error" in reply:
            self.child.output.catch_up()
            if name := reply.get("last"):
                self.base.unshareable.add(name)
                log.warning("%s can't be shared, so each app will import its own: %s", name, reply["error"])
            raise StartError(reply["error"])
        self.stage = TemplateStage.READY

    async def survey(self, module: str, directory: str) -> frozenset[str]:
        """The frameworks that an app seems to import."""
        async with self._lock:
            reply = await self._ask({"do": "survey", "module": module, "directory": directory})
        return frozenset(reply["frameworks"])

    async def is_usable(self, fresh_after: float | None) -> bool:
        """Whether it is alive, with libraries no older than `fresh_after`. One that is stale is retired."""
        if fresh_after is not None and self._current_at < fresh_after:
            await asyncio.wait([self.setup_ended])
            async with self._lock:
                if self._current_at < fresh_after:  # or another start has asked meanwhile
                    asked = monotonic()
                    with contextlib.suppress(StartError):
                        if (await self._ask({"do": "check"}))["stale"]:
                            self.retire("its libraries changed")
                    self._current_at = asked
        return not self.failure

    async def fork(self, child: Child) -> int:
        """Fork `child`, and return its pid. Its first message makes it a worker, or another template."""
        if not self.setup_ended.done():
            await asyncio.wait([self.setup_ended])
        async with self._lock:
            pid: int = (await self._ask({"do": "fork", "mark": child.mark}, child.fds))["pid"]
        if not pid:
            raise StartError("the system refused to fork: it is out of memory, or at its limit of processes")
        child.template_memory = memory.resident(self.child.pid)
        return pid

    def retire(self, why: str = "the template was retired") -> None:
        self.failure = self.failure or why
        self.child.kill()

    def _on_exit(self, exited: asyncio.Future[int]) -> None:
        self._receive()  # read any reply that it sent before it exited
        self.failure = self.failure or f"the template {describe_exit(exited.result())}; see the log"
        asyncio.get_running_loop().remove_reader(self.child.channel.fileno())
        while self._replies:
            self._replies.popleft().set_result({})

    async def _ask(self, request: Message, fds: Sequence[int] = ()) -> Message:
        """Send a request, and return its reply.

        Cancelling is harmless: the reply is dropped when it comes.
        """
        if self.failure:
            raise StartError(self.failure)
        with contextlib.suppress(ConnectionError):  # `_on_exit` will fail the request
            socket.send_fds(self.child.channel, [json.dumps(request).encode()], fds)
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        await asyncio.wait([reply])
        if not reply.result():
            raise StartError(self.failure)
        return reply.result()

    def _receive(self) -> None:
        # A reset means that it exited with our request unread. What it had sent comes next.
        for _ in range(2):
            with contextlib.suppress(BlockingIOError, ConnectionResetError):
                if not (data := self.child.channel.recv(1 << 18)):
                    asyncio.get_running_loop().remove_reader(self.child.channel.fileno())
                else:
                    self._take_reply(json.loads(data))

    def _take_reply(self, reply: Message) -> None:
        # It may fail, and exit, before it has been asked anything.
        if "error" in reply and self.stage is not TemplateStage.READY:
            self.failure = self.failure or reply["error"]
        if self._replies:
            self._replies.popleft().set_result(reply)
