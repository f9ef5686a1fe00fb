"""One look at a running worker. It reads stacks and bytecode, and runs none of the app's code."""

import asyncio
import threading
import time
from collections.abc import Iterable
from weakref import WeakSet

from app_protos.link_pb2 import Look, LookRequest
from app_worker.app_call import AppCall
from app_worker.runtime.diagnostics.bystanders import Bystanders
from app_worker.runtime.diagnostics.own_code import OwnCode
from app_worker.runtime.diagnostics.places import Places
from app_worker.runtime.diagnostics.stacks import Stacks


class Looker:
    def __init__(self, stacks: Stacks, directory: str, app: str) -> None:
        """`app` is its "module:name"."""
        self._stacks = stacks
        self._own_code = OwnCode(directory, app)
        self._from_start_up: WeakSet[object] = WeakSet()

    def note_start_up(self) -> None:
        """Call this once the app has started."""
        self._from_start_up = WeakSet([*asyncio.all_tasks(), *threading.enumerate()])

    def look(self, request: LookRequest, calls: Iterable[AppCall]) -> Look:
        began, wanted = time.thread_time(), set(request.calls)
        chosen = [call for call in calls if request.whole or call.number in wanted]
        parts = self._stacks.all_parts(chosen) if request.whole else self._stacks.parts_and_holders(chosen)
        places = Places(self._own_code, parts)
        look = Look(places=places.of_calls(self._stacks.cancelled_at(wanted)))
        if request.whole:
            look.bystanders.extend(Bystanders(self._own_code, places, self._from_start_up))
        look.seconds = time.thread_time() - began
        return look
