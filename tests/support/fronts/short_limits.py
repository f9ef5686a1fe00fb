"""The `supervisor` command, with the named limits of its listeners cut to a second, which a test can outwait.

SHORT_LIMITS holds the names.
"""

import os
from unittest import mock

from app_supervisor.cli import main
from app_supervisor.doors.net import limits

with mock.patch.multiple(limits, **dict.fromkeys(os.environ["SHORT_LIMITS"].split(), 1)):
    main()
