"""What each app starts from in a new front, given what the front before it ran."""

from collections.abc import Mapping
from dataclasses import replace

from app_supervisor.config import ConfigError
from app_supervisor.config.kinds import AppKind
from app_supervisor.config.settings import AppSettings
from app_supervisor.handover.front_record import PreviousRecord
from app_supervisor.keeping.plan.app_state import AppState, Past, Release


def as_before(previous: PreviousRecord) -> dict[str, AppState]:
    """For a recovery, or for undoing an upgrade."""
    known = previous.releases().items()
    return {name: _state(release, past, bool(release.code)) for name, (release, past) in known}


def from_disk(on_disk: Mapping[str, AppSettings], previous: PreviousRecord) -> dict[str, AppState]:
    """For a first start or an upgrade. Raises ConfigError.

    An upgrade is a deploy only for an app whose code or settings have changed. One that was rolled back
    stays so.
    """
    known = {name: _brought_up_to_date(*one) for name, one in previous.releases().items() if name in on_disk}
    changed = {name for name, (release, past) in known.items() if _has_changed(release, past, on_disk[name])}
    states = {}
    for name, settings in on_disk.items():
        if name not in known and name in previous.apps and previous.apps[name].rolled_back:
            raise ConfigError(
                f"{name} was rolled back, and this release of the supervisor can't run the code that was "
                f"kept for it; deploy {name} first"
            )
        before, past = known.get(name) or (Release(settings), Past())
        release = Release(settings)
        if past.undone:
            release, past = before, past._replace(undone=settings)
        elif (settings.part_of or name) in changed:
            # The way back is settled now, since an app and its parts may start in any order.
            past = Past(previous=before if before.is_settled else None)
        elif before.code and name not in changed and settings.before_deploy:
            release = Release(settings, location=before.code.location, prepared=len(settings.before_deploy))
        states[name] = _state(release, past, has_run=bool(before.code))
    return states


def _has_changed(release: Release, past: Past, settings: AppSettings) -> bool:
    if past.undone or not release.code:
        return False
    return settings != release.settings or release.code.differs_from_disk()


def _brought_up_to_date(release: Release, past: Past) -> tuple[Release, Past]:
    in_force = _with_all_keys(release)
    served = in_force if past.served is release else past.served and _with_all_keys(past.served)
    return in_force, Past(served, past.previous and _with_all_keys(past.previous), past.undone)


def _with_all_keys(release: Release) -> Release:
    """Give an earlier front's settings the defaults of any keys that it did not know."""
    return replace(release, settings=AppSettings.model_construct(**vars(release.settings)))


def _state(release: Release, past: Past, has_run: bool) -> AppState:
    # A command may wait long for the earlier front's copy to finish its job, which must not fail /startupz.
    is_running = has_run and release.settings.kind is AppKind.COMMAND
    return AppState(release, past=past, has_been_ready=is_running)
