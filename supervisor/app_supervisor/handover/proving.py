"""An upgrade counts only if the new front's apps start and pass their health checks."""

import asyncio
import logging
from collections.abc import Mapping

from app_supervisor.config.kinds import AppKind
from app_supervisor.handover.front_record import AppSummary
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import Reply
from app_supervisor.processes import StartError
from app_supervisor.routing.admission.locks import Locks

log = logging.getLogger("app_supervisor")

_OPTIONAL_SECONDS = 5  # how much longer an upgrade waits for apps that are not `required`
_TURN_SECONDS = 1  # how long it waits for the earlier front's copy of a command to exit


async def prove_apps(apps: Apps, starts: Mapping[str, Reply], before: Mapping[str, AppSummary]) -> None:
    """Raise StartError if one of the apps in `starts` fails.

    An app that is not `required` counts only if it was running before, and fails within _OPTIONAL_SECONDS.
    """
    required: set[asyncio.Task[None]] = set()
    optional: set[asyncio.Task[None]] = set()
    for name, start in starts.items():
        keeper = apps.keepers[name]
        if keeper.view.settings.required:
            required.add(asyncio.create_task(_prove(keeper, start, apps.dependencies.locks)))
        elif name in before and before[name].has_run:
            optional.add(asyncio.create_task(_prove(keeper, start, apps.dependencies.locks)))
    try:
        for proofs, patience in ((required, None), (optional, _OPTIONAL_SECONDS)):
            if proofs:
                done, _ = await asyncio.wait(proofs, timeout=patience, return_when=asyncio.FIRST_EXCEPTION)
                if failures := [str(error) for proof in done if (error := proof.exception())]:
                    raise StartError("\n".join(failures))
    finally:
        for proof in required | optional:
            proof.cancel()
        await asyncio.gather(*required, *optional, return_exceptions=True)


async def await_start(keeper: Keeper, start: Reply, locks: Locks) -> str | None:
    """Return a start's error or "", or None for a command whose earlier copy is still finishing its work."""
    while not start.done():
        await asyncio.wait([start], timeout=_TURN_SECONDS)
        if keeper.view.settings.kind is AppKind.COMMAND and keeper.name in locks.blocked:
            message = "it starts once its copy from before the upgrade has finished its work and exited"
            log.info(message, extra={"app": keeper.name})
            return None
    return start.result()


async def _prove(keeper: Keeper, start: Reply, locks: Locks) -> None:
    """Start one app and check its health. Even an idle app is started, since its code may have changed."""
    if (error := await await_start(keeper, start, locks)) is None:
        return
    error = error or await keeper.wake()
    health = next((worker.health for worker in keeper.view.taking_calls), None)
    if not error and health and (error := await health.wait_to_pass()):
        error = f"its health check, {keeper.view.settings.health}, {error}"
    if error:
        raise StartError(f"{keeper.name} did not start:\n{error}")
