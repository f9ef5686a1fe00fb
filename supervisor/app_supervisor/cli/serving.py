"""`serve`, in a process that the parent has started: one front."""

import traceback
from argparse import Namespace

import uvloop

from app_supervisor.cli import CommandError
from app_supervisor.cli.running import forking, logging_to_stderr, run_loop, run_until_stopped
from app_supervisor.config import ConfigError
from app_supervisor.front import Front
from app_supervisor.handover.inheritance import Inheritance
from app_supervisor.handover.lifecycle import FrontLifecycle
from app_supervisor.handover.parent_link import ParentLink
from app_supervisor.processes import StartError
from app_supervisor.processes.children.memory import cgroup_limit


def run_front(arguments: Namespace) -> int:
    async def run() -> None:
        inheritance = Inheritance(link, arguments.apps, arguments.state_dir)
        config, setup, allowed = inheritance.config, inheritance.setup, cgroup_limit()
        with inheritance.run_folder as run_folder:
            async with (
                logging_to_stderr(arguments.json or config.server.log_format == "json") as logs,
                forking(run_folder, logs) as launcher,
            ):
                link.on_death = launcher.kill_all
                front = Front(setup, config, launcher, logs, inheritance.locks)
                front.memory_limit = config.server.max_memory or (allowed and allowed * 9 // 10)
                await run_until_stopped(front, FrontLifecycle(front, link, inheritance), arguments.watch)

    link = ParentLink()
    try:
        run_loop(uvloop.new_event_loop(), run())
    except Exception as error:
        if not link.has_predecessor:
            raise
        is_plain = isinstance(error, CommandError | ConfigError | StartError)
        link.report(str(error) if is_plain else traceback.format_exc())
        return 1
    return 0
