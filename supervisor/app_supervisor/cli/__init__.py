"""The `supervisor` command. Each command imports only what it needs, since start-up time counts."""

import contextlib
import importlib
import json
import os
import sys
from typing import NoReturn

from app_supervisor.cli.arguments import parse
from app_supervisor.config import ConfigError

# What the supervisor was started with, before `main` adds to it. Workers inherit this.
INHERITED = dict(os.environ)


class CommandError(Exception):
    def __init__(self, message: str, exit_code: int = 1, **fields: object) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.fields = fields


def main() -> NoReturn:
    arguments = parse(sys.argv[1:])
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it writes to standard error, where it could block
    module, _, function = arguments.run.partition(":")
    try:
        code = getattr(importlib.import_module(f"{__name__}.{module}"), function)(arguments) or 0
    except (CommandError, ConfigError) as error:
        failure = (
            error if isinstance(error, CommandError) else CommandError(str(error), 2, reason="invalid_config")
        )
        from app_supervisor.reporting.text import escape

        if arguments.json:
            print(json.dumps({"error": {"message": str(failure), **failure.fields}}))
        print(escape(f"supervisor: {failure}"), file=sys.stderr)
        code = failure.exit_code
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:  # as under `| head`
        code = 0
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # the usual exit would wait for threads, and in `dev` those may be strands
