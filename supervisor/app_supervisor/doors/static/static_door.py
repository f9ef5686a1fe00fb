"""Answer requests for static files. No worker is involved, so an app's state makes no difference."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

from app_protos.errors import CallError
from app_protos.transport import turns
from app_supervisor.config.settings import AppSettings
from app_supervisor.doors.net.exchange import Exchange
from app_supervisor.doors.net.listener import Capacity
from app_supervisor.doors.static import conditions
from app_supervisor.doors.static.confined import is_servable
from app_supervisor.doors.static.disk import Disk, Found, OpenFile, Query
from app_supervisor.doors.static.folder import PIECE_BYTES, File, Folder
from app_supervisor.doors.static.send_budget import SendBudget
from app_supervisor.reporting.log.access_log import AccessLog
from app_supervisor.routing.app_queue import AppQueue


class _AppFiles:
    def __init__(self, settings: AppSettings, folders: dict[str, list[str]], budget: SendBudget) -> None:
        self.settings = settings
        self.folders = folders
        self.budget = budget
        self.disks = {
            f"{prefix}/": [Disk(Folder(path, settings.user), settings.timeout) for path in paths]
            for prefix, paths in sorted(folders.items(), reverse=True)  # longer prefixes first
        }


class StaticDoor:
    def __init__(self, descriptors: Capacity) -> None:
        self._descriptors = descriptors
        self._apps: WeakKeyDictionary[AppQueue, _AppFiles] = WeakKeyDictionary()

    def serve(
        self,
        exchange: Exchange,
        queue: AppQueue,
        path: str,
        given: dict[bytes, bytes],
        to_app: Callable[[], None],
    ) -> bool:
        """Serve a GET or HEAD, or return False if it is the app's. Raises CallError.

        A folder at the root shares its paths with the app: `to_app` is called if it has no such file.
        """
        app = self._apps.get(queue)
        if app is None or app.settings is not queue.settings or app.folders != queue.static_folders:
            budget = app.budget if app else SendBudget()
            app = self._apps[queue] = _AppFiles(queue.settings, queue.static_folders, budget)
        for prefix, disks in app.disks.items():
            if path.startswith(prefix):
                if not is_servable(name := path[len(prefix) :]):
                    if prefix == "/":
                        return False
                    raise _not_found()
                exchange.patience, exchange.connection.group = queue.timeout, queue
                app.budget.hold(exchange, 0)
                query = name, conditions.encodings(given)
                request = _Request(
                    exchange, given, prefix, query, disks, app.budget, self._descriptors, to_app, monotonic()
                )
                disks[0].find(query, request.on_found)
                return True
        return False


@dataclass(slots=True)
class _Request:
    exchange: Exchange
    given: dict[bytes, bytes]
    prefix: str
    query: Query
    disks: list[Disk]  # the one that is being asked, and those to try after it
    budget: SendBudget
    descriptors: Capacity
    to_app: Callable[[], None]
    arrived: float
    found: Found = None

    def on_found(self, found: Found) -> None:
        self.found = found
        turns.take(self._step, self.exchange.connection.group)

    def _step(self) -> bool:
        if not self.exchange.closed:
            self.exchange.serve_with(self._respond)
        return False

    def _respond(self, exchange: Exchange) -> None:
        if isinstance(file := self.found, CallError):  # which a whole batch may share
            raise CallError(file.reason, file.message)
        if file is None and len(self.disks) > 1:
            self.disks = self.disks[1:]
            self.disks[0].find(self.query, self.on_found)
            return
        if file is None:
            if self.prefix != "/":
                raise _not_found()
            self.budget.release(exchange)
            self.to_app()
            return
        answer = conditions.answer(exchange.method, self.given, file)
        self.budget.hold(exchange, min(answer.stop - answer.start, PIECE_BYTES))
        exchange.pending = False
        if not exchange.complete:
            exchange.discard_body()
        if file.body is None and answer.stop:
            exchange.run(self._send_large(exchange, file))
        else:
            self._start(answer)
            exchange.end((file.body or b"")[answer.start : answer.stop])

    async def _send_large(self, exchange: Exchange, found: File) -> None:
        if not self.descriptors.make_room():
            raise CallError("overloaded", "the front has no descriptor to spare for this file")
        self.descriptors.open_files += 1
        opened = OpenFile(self.disks[0])
        try:
            if (file := await opened.open(found)) is None:
                raise _not_found()
            answer = conditions.answer(exchange.method, self.given, file)  # it may have been replaced
            self._start(answer)
            at, connection = answer.start, exchange.connection
            while at < answer.stop:
                may_send = exchange.takes_raw_bytes
                if may_send and opened.socket is None and self.descriptors.has_room():
                    opened.socket = connection.copy_descriptor()
                    self.descriptors.open_files += 1
                sent, piece = await opened.advance(at, answer.stop, may_send)
                connection.written += sent
                await turns.wait(connection.group)
                if (at := at + sent + len(piece)) == answer.stop:
                    exchange.end(piece)
                    return
                exchange.write(piece)
                del piece
                await exchange.drained()
            exchange.end()
        finally:
            opened.close()
            self.descriptors.open_files -= 1 if opened.socket is None else 2

    def _start(self, answer: conditions.FileReply) -> None:
        exchange = self.exchange
        if (log := AccessLog.current) and log.sees_all:
            key = exchange.app, exchange.method.decode(), f"{self.prefix}{{file}}", answer.status, "ok"
            log.served_file(key, exchange.target, exchange.connection.client[0], monotonic() - self.arrived)
        exchange.start(answer.status, answer.headers)


def _not_found() -> CallError:
    return CallError("unknown_handler", "there is no such file")
