"""All that a front starts from: its settings, its apps' code, its folders, its sockets and its locks."""

import os

from app_protos.process.memory_files import memory_file
from app_supervisor.config.loading import load
from app_supervisor.doors.sockets.table import Sockets
from app_supervisor.front import FrontSetup
from app_supervisor.handover import resuming
from app_supervisor.handover.front_record import Basis, PreviousRecord
from app_supervisor.handover.packages import PACKAGES
from app_supervisor.handover.parent_link import ParentLink
from app_supervisor.host import folders
from app_supervisor.parent import protocol as say
from app_supervisor.routing.admission.locks import Locks

_JOBS = "jobs"
_LOCKS = "locks"
_STATE = "state"


class Inheritance:
    def __init__(self, link: ParentLink, apps_file: str, state_dir: str | None) -> None:
        """Read or restore the settings, and claim the rest.

        `state_dir` is the command line's. Raises ConfigError or InUseError.
        """
        previous = PreviousRecord(link.inherited)
        self.before = previous.apps  # the apps as the previous front had them
        credentials = run_folder = None
        if link.is_rerun:
            link.keep(PACKAGES, link.inherited.pop(PACKAGES))  # it stays open, since we import from it
            credentials = previous.credentials()
            self.states = resuming.as_before(previous)
            apps = {name: state.release.settings for name, state in self.states.items()}
            config, apps_file, state_dir, run_folder = previous.basis()
            self.config = config.model_copy(update={"apps": apps})
        else:
            self.config = load(apps_file)
            self.states = resuming.from_disk(self.config.apps, previous)
            apps_file = os.path.abspath(apps_file)
            state_dir = os.path.realpath(state_dir or self.config.server.state_dir)
        self._link, self._state = link, link.inherited.pop(_STATE, None)
        self.claim_state(state_dir)
        self.sockets = Sockets(self.config, state_dir, link.inherited, link)
        self.setup = FrontSetup(apps_file, state_dir, self.sockets, credentials, _shared_file(link, _JOBS))
        self.locks = _open_locks(link)
        self.run_folder = run_folder or folders.RunFolder(apps_file, state_dir)
        self.basis = Basis(self.config.model_copy(update={"apps": {}}), apps_file, state_dir, self.run_folder)
        link.close_inherited()

    def claim_state(self, folder: str) -> None:
        """Lock the state folder, unless we share a lock on it already. Raises ConfigError or InUseError."""
        held = self._state
        if held is None or not (os.path.isdir(folder) and os.path.samestat(os.fstat(held), os.stat(folder))):
            self._state = folders.claim_state(folder)
            if held is not None:
                os.close(held)
        assert self._state is not None
        self._link.keep(_STATE, self._state)


def _shared_file(link: ParentLink, name: str) -> int:
    """Return the file in memory that all fronts share under this name."""
    fd = link.inherited.pop(name) if name in link.inherited else memory_file(name)
    link.keep(name, fd)
    return fd


def _open_locks(link: ParentLink) -> Locks:
    """Open the shared lock file anew: locks taken through one open file description never conflict."""
    shared = _shared_file(link, _LOCKS)
    link.keep(say.OWN + _LOCKS, own := os.open(f"/proc/self/fd/{shared}", os.O_RDWR))
    os.close(shared)
    return Locks(own)
