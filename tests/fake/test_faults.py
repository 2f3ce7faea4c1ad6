import math

import anyio
import pytest

from ebbtide.model.kinds import NODE
from ebbtide.ports import ClusterUnavailable, Forbidden
from ebbtide_adapters.fake import Fault
from ebbtide_adapters.fake.background import in_background
from ebbtide_adapters.testing import node
from tests.support.memory import Transcript

pytestmark = pytest.mark.ebbtide


@pytest.mark.parametrize("after", [False, True])
async def test_a_call_fails_before_or_after_it_takes_effect(world, after):
    world.add(node("a"))
    world.client.faults.inject(Fault(ClusterUnavailable("lost"), after=after), "delete")
    with pytest.raises(ClusterUnavailable):
        await world.client.delete(NODE, "a")
    assert ("a" not in world.nodes) == after


async def test_a_fault_strikes_only_matching_calls_and_only_so_often(world):
    world.add(node("a"), node("b"))
    world.client.faults.inject(Fault(Forbidden("no")), "get", kind="Node", name="a", times=2)
    await world.client.get(NODE, "b")
    for _ in range(2):
        with pytest.raises(Forbidden):
            await world.client.get(NODE, "a")
    await world.client.get(NODE, "a")
    assert [call.name for call in world.client.faults.calls] == ["b", "a", "a", "a"]


async def test_a_hanging_call_times_out_until_the_faults_are_cleared(world):
    world.client.faults.choose = lambda call: Fault(delay=math.inf)
    with pytest.raises(ClusterUnavailable):
        await world.client.list(NODE)
    assert anyio.current_time() == world.client.timeout
    world.client.faults.clear()
    assert await world.client.list(NODE) == []


async def test_in_an_outage_calls_fail_and_a_watch_misses_changes_until_it_lists_again(world):
    world.add(node("a"), node("b"))
    watcher = Transcript()
    async with in_background(lambda: world.client.watch(NODE, watcher)):
        await world.advance(1)
        watcher.heard.clear()
        world.client.go_down(60)
        with pytest.raises(ClusterUnavailable):
            await world.client.list(NODE)
        await world.advance(1)
        await world.cluster.delete(NODE, "a")
        await world.advance(58)
        assert watcher.heard == ["stale"]
        await world.advance(2)
    assert watcher.heard == ["stale", "listing", "changed b", "synced"]


async def test_watch_events_come_late_and_twice_but_in_order(world):
    world.add(node("a"), node("b"))
    watcher = Transcript()
    async with in_background(lambda: world.client.watch(NODE, watcher)):
        await world.advance(1)
        watcher.heard.clear()
        delays = iter([10, 0, 0, 0])
        world.client.watch_delay, world.client.repeat_events = lambda kind: next(delays), True
        for name in ("a", "b"):
            await world.cluster.delete(NODE, name)
        await world.advance(9)
        assert watcher.heard == []
        await world.advance(2)
    assert watcher.heard == ["deleted a", "deleted a", "deleted b", "deleted b"]
