"""Every case, by name."""

from benchmarks.corpus import clients, concurrency, databases
from benchmarks.corpus.case import Case

CASES: dict[str, type[Case]] = {
    name: found
    for module in (databases, clients, concurrency)
    for name, found in vars(module).items()
    if isinstance(found, type) and issubclass(found, Case) and found is not Case and not name.startswith("_")
}
