import math

import anyio
import pytest

from harness_host._background import Timers
from harness_protocol._kit.tasks import open_tasks

pytestmark = pytest.mark.anyio


async def test_a_timer_goes_off_once_at_its_last_time_unless_it_is_cleared():
    def note(name):
        return lambda: called.append(name)

    called, done = [], anyio.Event()
    async with open_tasks() as tasks:
        timers, now = Timers(tasks), anyio.current_time()
        timers.set(hastened := note("hastened"), now + 3600)
        await anyio.wait_all_tasks_blocked()
        timers.set(put_off := note("put off"), now)
        timers.set(put_off, now + 3600)
        timers.set(cleared := note("cleared"), now)
        assert timers.clear(cleared) == now
        timers.set(hastened, now)
        timers.set(done.set, anyio.current_time() + 0.02)
        await done.wait()
        assert (called, timers.clear(hastened)) == (["hastened"], math.inf)


async def test_a_timer_that_fails_harms_no_other(caplog):
    async with open_tasks() as tasks:
        timers, done = Timers(tasks), anyio.Event()
        timers.set(lambda: 1 / 0, anyio.current_time())
        timers.set(done.set, anyio.current_time() + 0.01)
        await done.wait()
    assert "ZeroDivisionError" in caplog.text
