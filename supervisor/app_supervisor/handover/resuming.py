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
    return {name: _state(release, past) for name, (release, past) in previous.releases().items()}


def from_disk(on_disk: Mapping[str, AppSettings], previous: PreviousRecord) -> dict[str, AppState]:
    """For a first start or an upgrade. An app that was rolled back stays so. Raises ConfigError."""
    states, known = {}, previous.releases()
    for name, settings in on_disk.items():
        is_rolled_back = name in previous.apps and previous.apps[name].rolled_back
        if name not in known:
            if is_rolled_back:
                raise ConfigError(
                    f"{name} was rolled back, and this release of the supervisor can't run the code that was "
                    f"kept for it; deploy {name} first"
                )
            states[name] = AppState(Release(settings))
            continue
        release, (served, earlier, _) = known[name]
        release = _with_all_keys(release)
        past = Past(served and _with_all_keys(served), earlier and _with_all_keys(earlier))
        if is_rolled_back:
            states[name] = _state(release, past._replace(undone=settings))
        else:
            states[name] = _state(_next_release(release, settings), past)
    return states


def _next_release(before: Release, settings: AppSettings) -> Release:
    """An upgrade runs `before_deploy` only for an app whose code or settings have changed."""
    code = before.code
    if settings.before_deploy and settings == before.settings and code and not code.differs_from_disk():
        return Release(settings, location=code.location, prepared=len(settings.before_deploy))
    return Release(settings)


def _with_all_keys(release: Release) -> Release:
    """Give an earlier front's settings the defaults of any keys that it did not know."""
    return replace(release, settings=AppSettings.model_construct(**vars(release.settings)))


def _state(release: Release, past: Past) -> AppState:
    # A command may wait long for the earlier front's copy to finish its job, which must not fail /startupz.
    is_running = bool(past.served) and release.settings.kind is AppKind.COMMAND
    return AppState(release, past=past, has_been_ready=is_running)
