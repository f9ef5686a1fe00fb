"""The task that runs one of a keeper's processes: it waits its turn, starts it, and reports its end."""

import contextlib
import copy
import logging
import traceback
from time import monotonic

from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.workers.kept_process import WorkerContext
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.processes import StartError
from app_supervisor.text.masking import mask

log = logging.getLogger("app_supervisor")


async def run_worker(context: WorkerContext, launch: ev.Launch) -> None:
    """Start a worker and keep it until it and its descendants are dead. Cancellation kills the worker."""
    number, release, name = launch.worker, launch.release, context.queue.name
    held = contextlib.ExitStack()
    try:
        with context.starting:
            if not release.code:
                await context.dependencies.reserve_addresses(name, release.settings)
            await context.dependencies.locks.take_worker(name, release.settings.exclusive)
            held.callback(context.dependencies.locks.release_worker, name)
            began = monotonic()
            # Under preload_app, the hang may be in something that the import made, such as a lock that
            # workers share. A copy of the code has no template yet, and so is imported afresh.
            imports_afresh = context.state.for_trial and release.settings.preload_app
            code = copy.copy(release.code) if imports_afresh else release.code
            process = await context.dependencies.launcher.start(
                name, release.settings, launch.fresh_after, code
            )
            context.worker = KeptWorker(context, process, monotonic() - began)
        if context.worker:
            await context.worker.run(launch.must_be_healthy)
    except StartError as error:
        context.tell(ev.StartFailed(number, mask(str(error))))
    except Exception:  # a fault of ours must not leave the app starting for ever
        log.exception("the front failed to keep a worker", extra={"app": name})
        context.tell(ev.StartFailed(number, f"the front failed:\n{traceback.format_exc()}"))
        context.tell(ev.Lost(number, "crashed"))
    finally:
        held.close()
        context.tell(ev.Gone(number))
