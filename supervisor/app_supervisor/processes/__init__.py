"""Templates, workers and programs as operating-system processes: starting, measuring and ending them."""

import signal


class StartError(Exception):
    """Why a worker did not start, in words for the operator."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
