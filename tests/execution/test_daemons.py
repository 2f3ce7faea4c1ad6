import math

import pytest

from ebbtide import Settings
from ebbtide.model import keys
from ebbtide.ports import ClusterUnavailable, EvictionRefused
from ebbtide_adapters.fake import Fault
from ebbtide_adapters.testing import daemonset, deployment, node, pool
from tests.execution.scenes import current, drift_pool, is_unmarked, outdated, rollbacks, times

pytestmark = pytest.mark.ebbtide

GROUPS = Settings(drain_priority_config=((0, 600), (1000, 600)))
either_way = pytest.mark.parametrize("settings", [Settings(), GROUPS], ids=["one group", "priority groups"])


def add_empty_node(world):
    world.add(pool(), node("a"), daemonset("logs", ["a"], grace=300), daemonset("net", ["a"], grace=300, priority=2000))


def add_occupied_node(world):
    world.add(drift_pool(), outdated("a"), current("spare"), deployment("web", ["a"], grace=20))
    world.add(daemonset("logs", ["a", "spare"], grace=100))


async def seconds_to_remove(world, settings):
    await world.start(settings)
    await world.until(lambda: "a" not in world.nodes)
    return times(world, "terminate")[0] - times(world, "taint")[0]


def evicted(world):
    return sorted(event["pod"] for event in world.timeline.find("evict", daemon=True))


@either_way
async def test_daemons_are_evicted_from_an_empty_node_and_nobody_waits_for_them_to_stop(world, settings):
    add_empty_node(world)
    assert await seconds_to_remove(world, settings) < 2
    assert evicted(world) == ["default/logs-a", "default/net-a"]
    assert [event["grace"] for event in world.timeline.find("evict")] == [300, 300]


@either_way
@pytest.mark.parametrize(
    "fault",
    [Fault(EvictionRefused("no")), Fault(ClusterUnavailable("busy")), Fault(delay=math.inf)],
    ids=["refused", "throttled", "hanging"],
)
async def test_a_failing_eviction_holds_neither_the_empty_node_nor_another_daemon(world, settings, fault, caplog):
    caplog.set_level("INFO", "ebbtide")
    add_empty_node(world)
    world.client.faults.inject(fault, "evict", name="logs-a", times=None)
    assert await seconds_to_remove(world, settings) < 5
    assert evicted(world) == ["default/net-a"]
    assert "the eviction of daemon default/logs-a" in caplog.text


@pytest.mark.parametrize(("setting", "wish", "expected"), [(False, None, 0), (False, "true", 1), (True, "false", 0)])
async def test_a_daemons_annotation_overrides_the_setting(world, setting, wish, expected):
    world.add(pool(), node("a"), daemonset("logs", ["a"], annotations=wish and {keys.DAEMON_EVICTION[1]: wish}))
    await seconds_to_remove(world, Settings(daemonset_eviction_for_empty_nodes=setting))
    assert len(evicted(world)) == expected


async def test_on_an_occupied_node_daemons_leave_after_the_workloads_and_are_not_waited_for(world):
    add_occupied_node(world)
    assert await seconds_to_remove(world, Settings()) < 25
    assert times(world, "evict", daemon=True)[0] >= times(world, "stopped", pod="default/web-0")[0]


async def test_with_priority_groups_an_occupied_node_waits_for_its_daemons_but_not_for_their_successors(world):
    add_occupied_node(world)
    assert 120 <= await seconds_to_remove(world, GROUPS) < 125
    assert evicted(world) == ["default/logs-a"]


async def test_with_priority_groups_a_daemon_that_cannot_be_evicted_keeps_an_occupied_node(world):
    add_occupied_node(world)
    world.client.faults.inject(Fault(EvictionRefused("no")), "evict", name="logs-a", times=None)
    await world.start(GROUPS)
    await world.until(lambda: rollbacks(world))
    assert rollbacks(world) == ["daemon default/logs-a could not be evicted"]
    assert is_unmarked(world, "a")


async def test_a_daemon_that_was_recreated_is_not_evicted_again_after_a_restart(world):
    add_occupied_node(world)
    world.add(deployment("db", ["a"], priority=2000, grace=200))
    await world.start(GROUPS)
    await world.until(lambda: times(world, "evict", pod="default/db-0"))
    await world.restart()
    await world.until(lambda: "a" not in world.nodes)
    assert evicted(world) == ["default/logs-a"]
