"""A stall remembers when it began, however many calls it loses."""

import pytest

from app_supervisor.detection.observations import Fate, Look, Place, SeenCall, SeenWorker, Waits
from app_supervisor.detection.stalls import Stalls
from app_supervisor.detection.track_record import TrackRecord


@pytest.mark.parametrize("each_second", [2, 200, 1000])
@pytest.mark.parametrize("waits", [Waits.OWN_LOCK, Waits.POOL, Waits.OUTSIDE])
def test_callers_who_give_up_at_any_rate(each_second, waits):
    stalls, record, place, calls = Stalls(), TrackRecord("route"), Place("here", waits), []
    for now in range(1, 13):
        lost = [call._replace(fate=Fate.LEFT) for call in calls]
        calls = [SeenCall(now * each_second + n, record, now, now) for n in range(each_second)]
        look = Look(now, {call.number: place for call in calls})
        found = stalls.update(SeenWorker(1, calls=calls, lost=lost, look=look), [record], now)
    assert found["here"].waiters[0].since == 1
