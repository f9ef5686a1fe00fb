"""Flow control, for a call that streams in either direction. Most calls have none."""

import asyncio
from dataclasses import dataclass, field

from app_protos.transport.link import FRAME_COST


@dataclass(slots=True)
class Items:
    """Some of a stream's items, with what they take of its window."""

    values: list[bytes | str] = field(default_factory=list)
    size: int = 0
    has_large: bool = False  # one is larger than the window, so it has a grant and is not in `size`


class Flow:
    __slots__ = ("credit", "owed", "unread", "uploader", "writing")

    def __init__(self) -> None:
        # From the client to the worker.
        self.credit = 0  # how many more bytes the client may upload
        self.uploader: asyncio.Future[None] | None = None  # waits for credit
        # From the worker to the client.
        self.unread = Items()  # the door has yet to take these
        self.writing = Items()  # the door has taken these, and is writing them
        self.owed = 0  # credit that has yet to be returned to the worker

    def add(self, item: bytes | str, size: int, window: int) -> int:
        """Keep an item for the door. Returns how many bytes of the window it takes."""
        self.unread.values.append(item)
        if size > window:
            self.unread.has_large = True
            return 0
        self.unread.size += size + FRAME_COST
        return size + FRAME_COST

    def take(self) -> list[bytes | str]:
        taken, self.unread = self.unread, Items()
        self.writing.size += taken.size
        self.writing.has_large |= taken.has_large
        return taken.values

    def finish_writing(self) -> Items:
        written, self.writing = self.writing, Items()
        self.owed += written.size
        return written
