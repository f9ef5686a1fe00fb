"""On a front's PYTHONPATH, this makes opening any file named `slow-*` block until the gate `disk` opens."""

import os
import sys
import time
from pathlib import Path


def block(event, arguments):
    if event == "open" and str(arguments[0]).startswith("slow-"):
        with Path(os.environ["SCRATCH"], "disk.notes").open("a") as notes:
            print(arguments[0], file=notes)
        while not Path(os.environ["SCRATCH"], "disk.gate").exists():
            time.sleep(0.01)


sys.addaudithook(block)
