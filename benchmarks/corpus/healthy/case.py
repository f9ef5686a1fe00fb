"""What a healthy case consists of: an app, and the visit that is paid to it."""

import os
from typing import Any, ClassVar

from benchmarks.corpus.healthy.visit import Visit

# How long calls wait, in multiples of hang_timeout. After three, the supervisor may try a fresh worker if the
# route is known to be quick and nothing explains the wait. So only other waits are LONG.
SHORT, LONG = 2.2, 3.5


class Healthy:
    """A subclass's docstring is its row in the table. `build` runs in the server, and `play` outside it."""

    server: ClassVar[str] = "uvicorn"  # or "gunicorn" or "grpcio"
    # It loses calls, or looks just as a hang does. A second process may start, but no caller may notice.
    may_be_tried: ClassVar[bool] = False
    needs_database: ClassVar[bool] = False

    def build(self) -> Any:
        """Return the app, or for grpcio a function that registers the servicer."""
        raise NotImplementedError

    async def play(self, visit: Visit) -> None:
        raise NotImplementedError


def seconds(hang_timeouts: float) -> float:
    return hang_timeouts * float(os.environ["CASE_HANG_TIMEOUT"])


def note(effect: str) -> None:
    """Record a side effect, such as a mail that was sent. All of an app's processes share the file."""
    with open(os.environ["CASE_EFFECTS"], "a") as file:
        file.write(f"{effect}\n")
