"""Decide whether a worker hangs. Nothing here does I/O or reads a clock: it is given observations and a time.

`stalls` groups a worker's waiting calls by where they wait, and `rules` says how strong the evidence in each
group is. `case` is the state machine that acts on that, or on a failing health check. `detector` runs one
case for each, and returns the orders that `keeping/checks/trials.py` carries out.
"""
