"""Keep the parts of an app on its release: they start where it is, and follow its deploys and rollbacks."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from app_supervisor.host.services import Services
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan import following
from app_supervisor.keeping.plan.app_state import PART_FAILED, Deploy, Release, Reply
from app_supervisor.keeping.view import View
from app_supervisor.processes.code import Location


class _Place(NamedTuple):
    location: Location | None
    error: str = ""  # why there is none yet


class Parts:
    """A "whole" is the app that a part's `part_of` names."""

    def __init__(self, keepers: Callable[[], Mapping[str, Keeper]], services: Services) -> None:
        self._keepers = keepers
        self._services = services
        self._places: dict[str, _Place] = {}  # what each app's parts were last told
        self._deploying = Counter[str]()  # by whole: the deploys that its parts are to follow

    def of(self, whole: str) -> list[Keeper]:
        return [keeper for keeper in self._keepers().values() if keeper.view.newest_settings.part_of == whole]

    def introduce(self, part: Keeper, whole: str | None) -> None:
        """Tell a part where its app's release is. If that is not known yet, it is told later."""
        if whole:
            part.tell(following.on_follow, *self._places.get(whole, _Place(None)))

    def forget(self, whole: str) -> None:
        self._places.pop(whole, None)

    def after(self, whole: Keeper, deployed: Reply, follow: Callable[[], dict[str, Reply]]) -> Reply:
        """Once an app's deploy has succeeded, call `follow` to deploy its parts. The reply covers all."""
        reply: Reply = asyncio.get_running_loop().create_future()
        self._deploying[whole.name] += 1
        code_before = whole.view.code

        async def finish() -> None:
            error = await deployed
            self._deploying -= Counter([whole.name])
            self._announce(whole.view, _find(whole.view, known=None), is_news=True)
            # A release is in force once its first worker serves, even if a later one fails to start.
            is_in_force = whole.view.code not in (None, code_before) and not whole.view.deploy_error
            errors = [error] if error else []
            lead = "also, its part" if error else PART_FAILED
            for name, start in (follow() if is_in_force or not error else {}).items():
                if failure := await start:
                    errors.append(f"{lead} {name} did not follow:\n{failure}")
            if not reply.done():
                reply.set_result("\n".join(errors))

        self._services.start(f"parts of {whole.name}", finish)
        return reply

    def on_change(self, before: View, view: View) -> None:
        if view.settings.part_of:
            return
        known = self._places.get(view.name)
        place = _find(view, known.location if known else None)
        self._announce(view, place, is_news=place != known)
        if view.past.previous and view.past.previous is not before.past.previous:
            for part in self.of(view.name):
                part.tell(following.on_app_deployed)
        # No command brings the parts along after a first start, which may come long after theirs.
        if view.code and view.has_been_ready and not (before.has_been_ready or self._deploying[view.name]):
            for part in self.of(view.name):
                if part.view.location not in (None, place.location) and not part.view.deploys:
                    deploy = Deploy(Release(part.view.newest_settings), "config", with_app=True)
                    part.restart(deploy, only_if_started=True)

    def _announce(self, whole: View, place: _Place, is_news: bool) -> None:
        self._places[whole.name] = place
        for part in self.of(whole.name) if is_news else ():
            part.tell(following.on_follow, *place)


def _find(whole: View, known: Location | None) -> _Place:
    """Where an app's release is. Its parts must not run on new code before its `before_deploy` has."""
    if whole.release.needs_preparing and not whole.closed:
        error = f"it waits for {whole.name}, whose before_deploy has failed" if whole.start_error else ""
        return _Place(known, "" if known else error)
    return _Place(whole.location or known or Location.of(whole.settings.directory))
