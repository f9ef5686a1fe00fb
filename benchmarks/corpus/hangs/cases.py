"""Every case, by name. Those that use up the CPU come last, so that they delay few others."""

from benchmarks.corpus.finding import cases_in
from benchmarks.corpus.hangs import blocked_loops, children, clients, databases, locks, partial, queues, slow
from benchmarks.corpus.hangs.case import Case

CASES = cases_in(Case, databases, clients, locks, partial, queues, children, blocked_loops, slow)
