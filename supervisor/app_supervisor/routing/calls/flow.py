"""Flow control, for a call that streams in either direction. Most calls have none."""

import asyncio
from dataclasses import dataclass, field

from app_protos.transport.link import FRAME_COST


@dataclass(slots=True, eq=False)
class Flow:
    # From the client to the worker.
    credit: int = 0  # how many more bytes the client may upload
    uploader: asyncio.Future[None] | None = None  # waits for credit

    # From the worker to the client. An item is unread, then taken by the door, and then written.
    unread: list[bytes | str] = field(default_factory=list)
    # The bytes of the window that the items in each stage take. The worker is owed the last as credit.
    unread_size: int = 0
    taken_size: int = 0
    written_size: int = 0
    # An item that is larger than the window has a grant, and takes none of the window.
    is_large_unread: bool = False
    is_large_taken: bool = False

    def add(self, item: bytes | str, size: int, window: int) -> int:
        """Keep an item for the door. Returns how many bytes of the window it takes."""
        self.unread.append(item)
        if size > window:
            self.is_large_unread = True
            return 0
        self.unread_size += size + FRAME_COST
        return size + FRAME_COST

    def take(self) -> list[bytes | str]:
        self.taken_size += self.unread_size
        self.is_large_taken |= self.is_large_unread
        items, self.unread, self.unread_size, self.is_large_unread = self.unread, [], 0, False
        return items

    def finish_writing(self) -> None:
        self.written_size += self.taken_size
        self.taken_size, self.is_large_taken = 0, False
