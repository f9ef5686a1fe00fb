"""What app authors import."""

from app_worker.app import App
from app_worker.app_call import Context, context
from app_worker.app_errors import AppError, CallEndedError, ProcessDiedError, ResourceExhaustedError
from app_worker.processes import run_in_process
from app_worker.threads.pool import Pool, run_in_thread

__all__ = [
    "App",
    "AppError",
    "CallEndedError",
    "Context",
    "Pool",
    "ProcessDiedError",
    "ResourceExhaustedError",
    "context",
    "run_in_process",
    "run_in_thread",
]
