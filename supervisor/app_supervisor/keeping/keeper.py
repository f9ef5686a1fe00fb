"""One app's keeper. It alone changes the app's state, and after each event it makes that state true."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping import states
from app_supervisor.keeping.generation import Generation
from app_supervisor.keeping.states import Event, State
from app_supervisor.keeping.verdicts import Clock, Verdict, judge
from app_supervisor.processes import StartError
from app_supervisor.processes.worker import Launcher
from app_supervisor.reporting.incidents import Incidents
from app_supervisor.reporting.logs import Logs, mask
from app_supervisor.routing.route import Route
from app_supervisor.tasks import spawn

if TYPE_CHECKING:
    from app_supervisor.reporting.spans import Spans

_MAX_DRAINING = 2
# After this many workers in a row that lived under a second, the next start waits a little.
_SHORT_LIVES = 5
_REFUSALS = {
    State.STOPPED: "is stopped",
    State.FAILED: "failed to start, and will be tried again; its log says why",
    State.RETRYING: "failed to start, and is being tried again; its log says why",
}

Outcome = asyncio.Future[str]  # why a start failed, or nothing


@dataclass
class Surroundings:
    """What all keepers share."""

    launcher: Launcher
    logs: Logs
    incidents: Incidents
    spans: "Spans | None"


@dataclass
class Restart:
    time: float
    reason: str
    replaced: Generation | None


class Keeper:
    def __init__(
        self, name: str, settings: AppSettings, around: Surroundings, changed: Callable[[], None]
    ) -> None:
        self.name = name
        self.settings = settings  # for the next worker
        self.state = State.STOPPED
        self.route = Route(
            name, settings, lambda: self._fire(Event.DEMAND), [around.spans] if around.spans else []
        )
        self.serving: Generation | None = None
        self.draining: list[Generation] = []  # oldest first, and until each is gone
        self.has_been_ready = False
        self.start_error = ""
        self.last_restart: Restart | None = None
        self._around = around
        self._changed = changed
        self._log = logging.LoggerAdapter(logging.getLogger("app_supervisor"), {"app": name})
        self._attempt: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failures = self._short_lives = 0
        # A restart that is asked for during an attempt gets the next one, which sees what is on disk by then.
        self._answering: list[Outcome] = []
        self._asking: list[Outcome] = []
        self._asked_for = ""
        self._as_of: float | None = None
        self._cause: Restart | None = None  # of the next switch
        self._force = False
        self.closed = ""

    @property
    def is_up(self) -> bool:
        return self.state in (State.READY, State.RESTARTING, State.IDLE) and not self.closed

    @property
    def generations(self) -> list[Generation]:
        return [*self.draining, self.serving] if self.serving else list(self.draining)

    # What operators ask. The work is the keeper's, so giving up the wait changes nothing.

    def start(self, lazily: bool = False) -> Outcome:
        outcome: Outcome = asyncio.get_running_loop().create_future()
        self.closed = ""
        self._fire(Event.REST if lazily and self.state is State.STOPPED else Event.START)
        if self.serving or self.state is State.IDLE:
            outcome.set_result("")
        else:
            self._answering.append(outcome)
        return outcome

    def restart(self, reason: str, settings: AppSettings, force: bool = False) -> Outcome:
        outcome: Outcome = asyncio.get_running_loop().create_future()
        self._asking.append(outcome)
        self.settings, self._asked_for, self._force = settings, reason, force or self._force
        self.closed = ""
        if force:
            for generation in self.draining:
                generation.kill()
        if force or self.state is State.RETRYING:
            self._abort_attempt()
        self._fire(Event.RESTART)
        return outcome

    def stop(self, why: str = "is stopped", force: bool = False, bounded: bool = False) -> asyncio.Task[None]:
        """Calls already admitted are served first. If `bounded`, it all takes at most drain_timeout."""
        self.closed = self.route.admission.closed = why
        self._changed()
        return spawn(self._stop(force, bounded))

    async def _stop(self, force: bool, bounded: bool) -> None:
        cutoff = monotonic() + self.route.settings.drain_timeout
        while not force and self.closed and monotonic() < cutoff and self._has_unstarted_calls():
            await asyncio.sleep(0.01)
        if not self.closed:  # it has been started again
            return
        self._fire(Event.STOP)
        for generation in self.draining:
            if force:
                generation.kill()
            elif bounded:
                generation.cutoff = min(generation.cutoff, cutoff)
        if self.draining:
            await asyncio.wait([generation.gone for generation in self.draining])

    def _has_unstarted_calls(self) -> bool:
        return any(not (call.lane and call.lane.has_started(call)) for call in self.route.calls.values())

    # What the front sees.

    def check(self, clock: Clock) -> None:
        self.route.tick(clock.now)
        for generation in self.generations:
            watched = generation.worker.judged and not generation.ending
            if watched and (verdict := judge(generation.facts(clock), generation.settings)):
                self.condemn(generation, verdict)
        idle_timeout = self.settings.idle_timeout
        if idle_timeout and self.state is State.READY and self.serving:
            if self.route.calls or any(call.is_wanted for call in self.serving.lane.calls.values()):
                self.route.last_active = clock.now
            elif clock.now - max(self.route.last_active, self.serving.started_at) > idle_timeout:
                self._log.info("idle for %g s; stopping until the next call", idle_timeout)
                self._fire(Event.REST)

    def condemn(self, generation: Generation, verdict: Verdict) -> None:
        first = generation.verdict is None
        generation.verdict = verdict if first or verdict.kill else generation.verdict
        if verdict.kill:
            generation.kill(verdict)
            self._lose(generation)
        elif first:
            self._log.warning("worker %d: %s; it will drain", generation.worker.pid, verdict.summary)
            if verdict.reason != "unresponsive":  # a silent one gives its stacks only as it is killed
                generation.report(verdict)
            if generation is self.serving:
                self._blame(generation)
                self.route.dispatcher.hold_until = monotonic() + min(2, generation.settings.hang_timeout)
                self._fire(Event.SICK)

    def _lose(self, generation: Generation) -> None:
        if generation is self.serving:
            self._blame(generation)
            self._short_lives = self._short_lives + 1 if monotonic() - generation.started_at < 1 else 0
            self._retire()
            self._fire(Event.LOST)

    def _blame(self, generation: Generation) -> None:
        if generation.verdict and not (self._cause and self._cause.replaced):
            self._cause = Restart(time.time(), generation.verdict.reason, generation)

    # Making the state true.

    def _fire(self, event: Event) -> None:
        before, state = self.state, states.after(self.state, event)
        if event is Event.DEMAND and state is before:
            return
        self.state = state
        if before in (State.STOPPED, State.IDLE):
            self._as_of = monotonic()
        if state not in states.SERVES:
            self._retire()
        if state not in states.STARTS:
            self._abort_attempt()
        elif not self._attempt:
            self._attempt = spawn(self._try_to_start())
        if state in states.BACKS_OFF:
            delay = states.backoff(self._failures, self.settings.max_backoff)
            self._timer = self._timer or asyncio.get_running_loop().call_later(delay, self._fire, Event.TIMER)
        elif self._timer:
            self._timer.cancel()
            self._timer = None
        if state is State.STOPPED:
            self._answering += self._asking
            self._asking, self._cause, self._force = [], None, False
            self._answer("the app was stopped before its worker had started")
        refusal = _REFUSALS.get(state, "")
        settings, lanes = (
            (self.serving.settings, [self.serving.lane]) if self.serving else (self.settings, [])
        )
        self.route.serve(settings, lanes, self.closed or refusal, bool(refusal))
        self._changed()

    def _abort_attempt(self) -> None:
        if self._attempt:
            self._attempt.cancel()
            self._attempt = None

    def _retire(self) -> None:
        if old := self.serving:
            self.serving = None
            self.draining.append(old)
            old.bar()
            old.gone.add_done_callback(lambda _: self._forget(old))
            spawn(old.drain())
            for oldest in self._still_draining()[:-_MAX_DRAINING]:
                self._log.warning("ending worker %d early, to make room to drain", oldest.worker.pid)
                oldest.kill(oldest.verdict and oldest.verdict._replace(kill=True))

    def _forget(self, generation: Generation) -> None:
        self.draining.remove(generation)
        waits = self.route.figures.past_waits
        for pool in generation.worker.report.pools:
            waits[pool.name] = waits.get(pool.name, 0) + pool.wait_seconds

    def _still_draining(self) -> list[Generation]:
        return [generation for generation in self.draining if not generation.ending]

    async def _try_to_start(self) -> None:
        await self._make_room()
        if self._asking:
            self._answering += self._asking
            self._asking, self._as_of = [], monotonic()
            self._cause = self._cause or Restart(time.time(), self._asked_for, None)
        settings = self.settings
        as_of, self._as_of = monotonic() if self._failures else self._as_of, None
        error = ""
        try:
            worker = await self._around.launcher.start(self.name, settings, as_of)
        except StartError as failure:
            error = mask(str(failure))
        except Exception:  # a fault of ours must not leave the app starting for ever
            error = f"the front failed:\n{traceback.format_exc()}"
        self._attempt = None
        self.route.dispatcher.hold_until = 0
        if error:
            self._failed(error)
        else:
            around = self._around
            self._switch(Generation(self.route, worker, settings, around.logs, around.incidents, self._lose))
        self._answer(error)
        if self._asking:
            self._fire(Event.RESTART)
        else:
            self._force = False

    async def _make_room(self) -> None:
        if not self._asking and self._short_lives > _SHORT_LIVES:
            await asyncio.sleep(
                states.backoff(self._short_lives - _SHORT_LIVES, min(1, self.settings.max_backoff))
            )
        while (
            not self._force
            and self.state is State.RESTARTING
            and len(self._still_draining()) >= _MAX_DRAINING
        ):
            await asyncio.sleep(0.02)  # a recovery ends this wait, by changing the state
        if self.settings.exclusive or any(generation.settings.exclusive for generation in self.generations):
            if self.serving:
                self._retire()
                self._fire(Event.LOST)
            for generation in self.draining:
                generation.cutoff = min(generation.cutoff, monotonic() + generation.settings.drain_timeout)
                if self._force:
                    generation.kill()
            while self.draining:
                await asyncio.wait([generation.gone for generation in self.draining])

    def _switch(self, new: Generation) -> None:
        old = self.serving
        self._retire()
        if old and self._force:
            old.kill()
        self.serving, self.has_been_ready, self.start_error, self._failures = new, True, "", 0
        cause, self._cause = self._cause, None
        if cause:
            self.last_restart = cause
            self.route.figures.restarts[cause.reason] += 1
        self._fire(Event.STARTED)
        self._log.info(
            "worker %d is ready%s", new.worker.pid, f", after a restart ({cause.reason})" if cause else ""
        )

    def _failed(self, error: str) -> None:
        repeated, self.start_error = error == self.start_error, error
        if self.state is State.RESTARTING:
            self._cause = None
            if self.serving and not self._asking:
                self.settings = self.serving.settings
            next_step = "the old worker goes on serving"
        else:
            self._failures += 1
            next_step = f"trying again in {states.backoff(self._failures, self.settings.max_backoff):g} s"
        self._log.error("failed to start; %s%s", next_step, " (the same error)" if repeated else f"\n{error}")
        self._fire(Event.START_FAILED)

    def _answer(self, error: str) -> None:
        answering, self._answering = self._answering, []
        for outcome in answering:
            with contextlib.suppress(asyncio.InvalidStateError):  # whoever asked has gone
                outcome.set_result(error)
