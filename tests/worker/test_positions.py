"""Which of a call's tasks and threads explains its wait, and where most of several calls wait."""

from app_worker.runtime.diagnostics.positions import Part, Position, read, where_most_wait

FOLDER = "/srv/shop"


def thread(file, builtin="", **fields):
    code = compile("pass", f"{FOLDER}/{file}", "exec").replace(co_name="view")
    return Position("thread", ((code, 7),), builtin=builtin, **fields)


def test_the_same_code_in_two_files_is_told_apart():
    places = [read(thread(file), FOLDER).place for file in ("orders.py", "invoices.py")]
    assert places == ["orders.py:7 view", "invoices.py:7 view"]


def test_calls_that_only_queue_are_explained_by_the_threads_that_fill_the_pool():
    queued = Position("thread", (), "db", queued=True)
    holder = Part(thread("orders.py", "recv", pool="db"), None, None)
    place = where_most_wait([(queued,)] * 3, [holder], FOLDER)
    assert place == "orders.py:7 view, on a socket, which fills the pool db that they queue for"


def test_the_few_that_may_hold_a_lock_are_named_beside_the_many_that_wait():
    calls = [(thread("orders.py", "acquire"),)] * 3 + [(thread("stock.py", "recv"),)]
    place = where_most_wait(calls, [], FOLDER)
    assert place == "orders.py:7 view, on a lock (and 1 in stock.py:7 view, on a socket)"


def test_no_calls_wait_nowhere():
    assert where_most_wait([], [], FOLDER) == ""
