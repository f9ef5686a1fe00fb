"""Find the clients that have stopped reading their responses, so that their app can take back the memory."""

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import Connection


class ServedCall(Protocol):
    """The call that a request became."""

    def on_input(self) -> None: ...


class SilentList(Protocol):
    """Where an app lists the calls whose clients have long taken no output. It may `evict` those."""

    def add(self, call: Any, caller: "ClientWatch") -> None: ...
    def discard(self, call: Any) -> None: ...


@dataclass(slots=True, eq=False, repr=False)
class ClientWatch:
    """The part of an `Exchange` that watches its client. As a base class, it costs a request nothing."""

    connection: Connection
    call: ServedCall | None = None
    silent_callers: SilentList | None = None
    patience: float = limits.PATIENCE_SECONDS
    _watch: asyncio.TimerHandle | None = None  # runs while the client has output to take
    _is_quiet: bool = False  # it has none, and `_watch` only waits to ask whether it is still there
    _moved_at: float = 0.0  # when the client last sent a byte, or had nothing to take
    _behind_at: float = 0.0  # when it was last seen to have much to read

    def silent_for(self) -> float:
        """For how long the client has had output to take, and has neither taken nor sent a byte."""
        now = monotonic()
        if not self._watch or self._is_quiet:
            return 0
        if not self._is_owed_output():
            self._moved_at = now
        return now - max(self._moved_at, self._took_at())

    def note_input(self) -> None:
        self._moved_at = monotonic()

    def evict(self) -> None:
        """Abort the response, and free at once all that waits for the client."""
        raise NotImplementedError

    def _watch_client(self) -> None:
        self._watch = self.connection.loop.call_later(min(self.patience / 8, 1), self._look_at_client)

    def _look_at_client(self) -> None:
        if not self._is_owed_output():
            self._stop_watching()
            self._on_caught_up()
            return
        if self._is_backed_up() or self.connection.backlog() > limits.FAR_BEHIND_BYTES:
            self._behind_at = monotonic()
        self._watch_client()
        is_silent = self.silent_for() >= self.patience
        if self.call and self.silent_callers:
            if is_silent:
                self.silent_callers.add(self.call, self)
            else:
                self.silent_callers.discard(self.call)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch, self._is_quiet = None, False
        if self.call and self.silent_callers:
            self.silent_callers.discard(self.call)

    def _on_caught_up(self) -> None:
        """Called when the client is found to have taken all of its output so far."""

    def _is_owed_output(self) -> bool:
        return self._is_backed_up() or self.connection.backlog() > 0

    def _took_at(self) -> float:
        return self.connection.took_at()

    def _is_backed_up(self) -> bool:
        raise NotImplementedError
