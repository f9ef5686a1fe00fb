"""The signals that make a silent worker write out its stacks. Real-time ones, which apps rarely use."""

import signal

DUMP_ALL_THREADS = signal.SIGRTMIN + 9
# The first dump stops at 100 threads, before the main one. Linux gives a signal to that thread first.
DUMP_ONE_THREAD = signal.SIGRTMIN + 10

# Opens the dump file if the app has faulthandler write to a file of its own: then "OFFSET PATH" and a NUL.
DUMP_ELSEWHERE = b"elsewhere "
