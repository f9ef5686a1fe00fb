"""Templates and workers as operating-system processes: starting, measuring and ending them."""


class StartError(Exception):
    """Why a worker did not start, in words for the operator."""
