"""The task that runs one of a keeper's processes: it waits its turn, starts it, and reports its end."""

import contextlib
import copy
import logging
import traceback
from time import monotonic

from anyio import to_thread

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.commands.job_run import JobRun
from app_supervisor.keeping.commands.kept_command import KeptCommand
from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.plan.actions import Launch
from app_supervisor.keeping.plan.app_state import COULD_NOT_START
from app_supervisor.keeping.workers.kept_process import KeptProcess, WorkerContext
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.processes import StartError
from app_supervisor.processes.code import Code
from app_supervisor.text.masking import mask

log = logging.getLogger("app_supervisor")


async def run_worker(context: WorkerContext, launch: Launch) -> None:
    """Start a worker and keep it until it and its descendants are dead. Cancellation kills the worker."""
    number, failure = launch.worker, "the job was stopped before it had started"
    held = contextlib.ExitStack()
    try:
        with context.starting:
            if not context.state.run:  # a job's scheduler keeps its runs apart
                await _take_turn(context, held)
            if launch.compare_with and await _is_still_on_disk(launch.compare_with):
                context.tell(worker_events.on_same_code, number)
            context.worker = await _start(context, launch)
        if context.worker:
            await context.worker.run(launch.must_be_healthy)
    except StartError as error:
        failure = COULD_NOT_START
        context.tell(worker_events.on_start_failed, number, mask(str(error)))
    except Exception:  # a fault of ours must not leave the app starting for ever
        failure = "the front failed to keep the job"
        log.exception("the front failed to keep a worker", extra={"app": context.queue.name})
        context.tell(worker_events.on_start_failed, number, f"the front failed:\n{traceback.format_exc()}")
        context.tell(worker_events.on_lost, number, "crashed")
    finally:
        held.close()
        if isinstance(context.worker, JobRun) and context.worker.failure is not None:
            failure = context.worker.failure
        context.tell(worker_events.on_gone, number, failure if context.state.run else "")


async def _take_turn(context: WorkerContext, held: contextlib.ExitStack) -> None:
    """Claim what the process needs, waiting for any of another front's that are in its way."""
    name, release, locks = context.queue.name, context.state.release, context.dependencies.locks
    settings = release.settings
    if context.state.deploy or not release.code:
        context.dependencies.reserve_addresses(name, settings)
    held.callback(locks.blocked.discard, name)
    await locks.take_worker(name, settings.exclusive)
    held.callback(locks.release_worker, name)
    if settings.kind is AppKind.COMMAND:
        held.callback(locks.release_slot, await locks.take_slot(name, settings.workers[1]))


async def _is_still_on_disk(code: Code) -> bool:
    return not await to_thread.run_sync(code.differs_from_disk, abandon_on_cancel=True)


async def _start(context: WorkerContext, launch: Launch) -> KeptProcess:
    release, settings, began = launch.release, launch.release.settings, monotonic()
    if settings.kind is not AppKind.APP:
        kept = JobRun if release.is_job else KeptCommand
        return await kept.start(context, release.code or Code(settings.directory, location=release.location))
    # Under preload_app, the hang may be in something that the import made, such as a lock that
    # workers share. A copy of the code has no template yet, and so is imported afresh.
    code = copy.copy(release.code) if context.state.for_trial and settings.preload_app else release.code
    process = await context.dependencies.launcher.start(
        context.queue.name, settings, launch.fresh_after, code, release.location
    )
    return KeptWorker(context, process, monotonic() - began)
