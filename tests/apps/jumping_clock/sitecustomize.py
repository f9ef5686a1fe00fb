"""On a process's PYTHONPATH, this puts its wall clock a day ahead once the gate `jump` opens."""

import os
import time

real = time.time
time.time = lambda: real() + 86400 * os.path.exists(f"{os.environ['SCRATCH']}/jump.gate")
