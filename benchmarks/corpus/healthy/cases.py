"""Every healthy case, by name."""

from benchmarks.corpus.finding import cases_in
from benchmarks.corpus.healthy import (
    chat,
    held_locks,
    limiters,
    mcp_server,
    models,
    outages,
    polls,
    schedulers,
    servicers,
    subscribers,
    uploads,
)
from benchmarks.corpus.healthy.case import Healthy

HEALTHY = cases_in(
    Healthy,
    *(chat, mcp_server, subscribers, polls, schedulers, limiters),
    *(models, held_locks, uploads, servicers, outages),
)
