"""What could be holding the lock or pool that a stall's calls wait for. In doubt, it could."""

from app_supervisor.detection.observations import Bystander, Place, SeenCall, Waits
from app_supervisor.detection.stalls import Stall


def possible_holders(stall: Stall) -> list[Bystander] | None:
    """Return None if the calls wait for something else, or no look has covered the whole worker yet."""
    if stall.place.waits not in (Waits.OWN_LOCK, Waits.POOL) or not stall.looked_at:
        return None
    # A call that came after one of these began to wait is behind it in the queue.
    queued_at = min((waiter.seen_at for waiter in stall.present), default=stall.looked_at)
    return [
        other
        for other in stall.bystanders
        if ((call := stall.calls.get(other.call)) is None or call.arrived <= queued_at)
        and _could_hold(stall.place, other, call)
    ]


def _could_hold(place: Place, other: Bystander, call: SeenCall | None) -> bool:
    if other.waits in (Waits.OWN_LOCK, place.waits):  # it waits too
        return False
    if other.is_job or other.may_hold_lock:
        return True
    # No stack shows what a library holds for a call, or a generator that waits for its reader.
    if call and call.awaits_client:
        return True
    is_request = call is not None and not call.is_open_stream
    if place.waits is Waits.OWN_LOCK:
        is_at_work = is_request and other.waits not in (Waits.SIGNAL, Waits.SLEEP)
        return is_at_work or (place.hides_holder and bool(other.call))
    is_at_work = is_request and other.waits is not Waits.SIGNAL
    return is_at_work or other.may_hold_connection or other.waits is Waits.OUTSIDE
