"""The signals that make a silent worker write out its stacks. Real-time ones, which apps rarely use."""

import signal

DUMP_ALL_THREADS = signal.SIGRTMIN + 9
# A dump of all threads stops at 100, and may miss the main one. This signal dumps only the thread that
# receives it, and Linux offers a signal to the main thread first.
DUMP_ONE_THREAD = signal.SIGRTMIN + 10

# The dump file starts with this if the app has pointed faulthandler at a file of its own. "OFFSET PATH" and a
# NUL follow, which say where in that file a dump will be.
DUMP_ELSEWHERE = b"elsewhere "
