"""`serve` runs twice: first to become the parent, which then runs the same command line for each front."""

import os
from argparse import Namespace

from app_supervisor.cli import INHERITED
from app_supervisor.parent import protocol


def serve(arguments: Namespace) -> int:
    if protocol.ROLE not in os.environ:
        from app_supervisor.parent.launch import become_parent

        become_parent(INHERITED)
    from app_supervisor.cli.serving import run_front

    return run_front(arguments)
