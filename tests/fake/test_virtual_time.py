import random
import subprocess
import sys
import threading

import anyio
import pytest

from ebbtide_adapters.fake import Deadlock, VirtualClock, run_virtual

pytestmark = pytest.mark.ebbtide


async def test_the_clock_shows_its_start_plus_the_time_slept():
    clock = VirtualClock(1000)
    await anyio.sleep(6 * 3600)
    assert clock.now() == 1000 + 6 * 3600


async def test_timers_still_fire_after_years():
    await anyio.sleep(3 * 365 * 86400)
    with anyio.move_on_after(0.01) as scope:
        await anyio.sleep_forever()
    assert scope.cancelled_caught


async def test_breathing_costs_a_millisecond_so_a_deadline_ends_a_computation():
    clock, slices = VirtualClock(), 0
    with anyio.move_on_after(2):
        while True:
            await clock.breathe()
            slices += 1
    assert slices == pytest.approx(2000, abs=3)


async def test_other_tasks_keep_their_times_beside_a_computation():
    clock, woke = VirtualClock(), []

    async def sleeper():
        await anyio.sleep(0.5)
        woke.append(clock.now())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sleeper)
        for _ in range(1000):
            await clock.breathe()
    assert woke == [pytest.approx(0.5, abs=0.005)]


@pytest.mark.parametrize("wait", [anyio.sleep_forever, lambda: anyio.Event().wait()])
def test_waiting_for_what_can_never_come_is_a_deadlock(wait):
    async def main():
        await wait()

    with pytest.raises(Deadlock):
        run_virtual(main)


async def test_tasks_cancelled_together_wake_in_the_order_of_their_creation():
    woke = []

    async def wait(number):
        try:
            with anyio.CancelScope():
                await anyio.sleep_forever()
        finally:
            woke.append(number)

    async with anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(wait, number)
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert woke == list(range(200))


def test_the_seed_decides_the_jitter_and_the_callers_randomness_is_untouched():
    async def draw():
        return random.random()

    before = random.getstate()
    assert run_virtual(draw, seed=1) == run_virtual(draw, seed=1) != run_virtual(draw, seed=2)
    assert random.getstate() == before


@pytest.mark.ebbtide(speed=10_000)
async def test_the_sped_up_clock_waits_for_threads():
    clock, go = VirtualClock(), threading.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, go.wait)
        await anyio.sleep(600)
        go.set()
    assert clock.now() >= 600


def test_a_speed_must_be_positive():
    with pytest.raises(ValueError, match="speed"):
        run_virtual(anyio.sleep, 1, speed=0)


def test_the_fakes_import_no_kubernetes_client():
    code = "import sys, ebbtide_adapters.fake.simulation; sys.exit('kubernetes_asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
