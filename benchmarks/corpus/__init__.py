"""Hangs that real apps have, and healthy apps that look hung. The benchmark and the tests share them.

Each hang is played twice: with callers who give up after 3 s, and with callers who never do. A fresh worker
must answer in the time for its kind, and the incident must name its line. Outages are played once, and must
keep their worker. The gunicorns have one worker each, and their callers give up.

Each healthy app runs beside its usual server, and every reply, start and side effect must be the same. One
that loses calls, or looks just as a hang does, sets `may_be_tried`, and may then start a second process.

To add a hang, subclass `Case` with its `row` (its kind), `work`, which each call runs, and `trip`, which
starts the hang. To add a healthy app, subclass `Healthy` with `build`, which returns the app, and `play`,
which calls it. `python -m benchmarks.hangs --help` says how to play a few.
"""
