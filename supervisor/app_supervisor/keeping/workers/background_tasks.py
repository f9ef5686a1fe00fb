"""Hold a deploy until its worker's background tasks run steadily."""

import anyio

from app_protos.link_pb2 import BackgroundTask
from app_supervisor.processes.workers.worker_handle import WorkerHandle

_POLL_SECONDS = 0.05


async def wait_until_steady(worker: WorkerHandle, ignored: frozenset[str], seconds: float) -> str:
    """Wait for every task to run steadily, but for the `ignored` ones. Returns why one does not, or ""."""
    with anyio.move_on_after(seconds):
        while not worker.report.background_tasks:
            await anyio.sleep(_POLL_SECONDS)
        while True:
            tasks = [task for task in worker.report.background_tasks if task.name not in ignored]
            for task in tasks:
                if task.state == BackgroundTask.FAILING:
                    return f"its background task {task.name} keeps failing:\n{task.traceback}"
            if all(task.state == BackgroundTask.STEADY for task in tasks):
                return ""
            await anyio.sleep(_POLL_SECONDS)
    return f"its background tasks did not run steadily within the start_timeout of {seconds:g} s"
