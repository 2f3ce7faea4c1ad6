import orjson
import pytest

from ebbtide import Settings, operations
from ebbtide.model import keys, kinds
from ebbtide.model.selectors import Taint
from ebbtide_adapters.fake import Defect, Fault
from ebbtide_adapters.testing import deployment, node, pod, pool, statefulset
from tests.execution.scenes import (
    IMAGE,
    annotate,
    current,
    drift_pool,
    is_unmarked,
    outdated,
    phase,
    rollbacks,
    taints,
    times,
    untaint,
)

pytestmark = pytest.mark.ebbtide

PROTECTED = "karpenter.sh/do-not-disrupt"


def lag(world, late_kind, seconds):
    world.client.watch_delay = lambda kind: seconds if kind == late_kind else 0


async def test_a_protected_pod_that_binds_just_before_the_taint_cancels_the_command(world):
    world.add(drift_pool(), current("old"), current("spare"), deployment("web", ["old"]))
    await world.start()
    lag(world, kinds.POD, 100)
    world.add(deployment("batch", ["old"], annotations={PROTECTED: "true"}))
    await world.cluster.patch(kinds.NODE, "old", {"metadata": {"labels": {IMAGE: "old"}}})
    await world.settle()
    assert "default/batch-0" in rollbacks(world)[0]
    assert world.timeline.evictions == 0
    assert is_unmarked(world, "old")


async def test_an_empty_node_that_gains_a_pod_just_before_the_taint_stays(world):
    world.add(pool(policy="WhenEmpty"), node("a"))
    await world.start()
    lag(world, kinds.POD, 100)
    world.add(deployment("web", ["a"]))
    await world.settle()
    assert rollbacks(world)[0] == "it is no longer empty"
    assert is_unmarked(world, "a")


async def test_a_pod_that_is_protected_in_the_middle_of_a_drain_ends_it(world):
    world.add(drift_pool(), outdated("old"), current("spare"), deployment("web", ["old", "old"]))
    await world.start()
    await world.until(lambda: world.timeline.evictions)
    [staying] = {"web-0", "web-1"} - {event["pod"].partition("/")[2] for event in world.timeline.find("evict")}
    await annotate(world, kinds.POD, staying, PROTECTED, "true")
    await world.settle()
    assert world.timeline.evictions == 1
    assert is_unmarked(world, "old")


async def test_a_namesake_of_a_pod_is_not_evicted(world):
    world.add(drift_pool(), outdated("old"), current("spare"), statefulset("db", ["old"], grace=1))
    world.client.faults.inject(Fault(delay=20), "evict")
    await world.start()
    await world.advance(5)
    await world.cluster.delete(kinds.POD, "db-0")
    await world.settle()
    assert world.pods["default/db-0"]["spec"]["nodeName"] == "spare"
    assert [call.name for call in world.client.faults.calls if call.verb == "evict"] == ["db-0"]
    assert world.timeline.evictions == 0


async def test_our_write_does_not_restore_a_taint_that_someone_has_just_removed(world):
    theirs = Taint("example.com/theirs", "NoSchedule")
    world.add(drift_pool(), outdated("old", taints=[theirs]), deployment("web", ["old"]))
    world.client.faults.inject(Fault(delay=5), "patch", kind="Node", times=2)
    await world.start()
    await world.advance(3)
    await untaint(world, "old", theirs.key)
    await world.until(lambda: phase(world, "old"))
    assert theirs.key not in taints(world, "old")


async def test_a_node_that_is_cordoned_just_before_the_taint_is_left_alone(world):
    world.add(pool(), node("a"))
    await world.start()
    lag(world, kinds.NODE, 100)
    await world.cluster.patch(kinds.NODE, "a", {"spec": {"unschedulable": True}})
    await world.settle()
    assert "cordoned" in rollbacks(world)[0]
    assert not world.timeline.find("taint")


async def test_a_replacement_smaller_than_advertised_cancels_the_command_and_its_size_is_remembered(world):
    world.add(drift_pool(), outdated("old"), deployment("web", ["old"], cpu="1900m"))
    world.provider.spoil(Defect(allocatable={"cpu": 1800}))
    await world.start()
    await world.until(lambda: rollbacks(world))
    assert "was advertised" in rollbacks(world)[0]
    assert (list(world.nodes), world.timeline.evictions) == (["old"], 0)
    notes = world.cluster.objects(kinds.CONFIG_MAP)["kube-system/ebbtide-control"]["data"]
    assert orjson.loads(notes["sizes"]) == {"small": {"cpu": 1800}}
    await world.restart()
    await world.settle()
    assert [node["metadata"]["labels"][keys.INSTANCE_TYPE] for node in world.nodes.values()] == ["medium"]


async def test_a_new_node_is_not_removed_before_its_pod_arrives(world):
    world.add(drift_pool(consolidate_after="0s"), outdated("old"), statefulset("db", ["old"], grace=300))
    await world.start()
    await world.settle()
    assert world.timeline.launches == 1
    assert [event["node"] for event in world.timeline.find("taint")] == ["old"]


async def test_an_abort_stops_the_evictions_and_keeps_the_replacement_that_a_pod_has_reached(world):
    world.add(drift_pool(), outdated("old"), deployment("web", ["old", "old"]))
    await world.start()
    await world.until(lambda: world.timeline.evictions)
    await operations.abort(world.cluster, "old", world.clock.now())
    await world.settle()
    assert (len(world.nodes), world.timeline.evictions) == (2, 1)
    assert all(is_unmarked(world, name) for name in world.nodes)


async def test_removing_the_taint_by_hand_aborts_the_command(world):
    world.add(drift_pool(), outdated("old"), deployment("web", ["old"]))
    await world.start()
    await world.until(lambda: world.timeline.launches)
    await untaint(world, "old", keys.DISRUPTED)
    await world.advance(10)
    assert rollbacks(world) == ["it was aborted"]
    assert list(world.nodes) == ["old"]


async def test_a_rollback_spares_a_replacement_whose_node_and_pods_the_watch_has_not_shown(world):
    world.add(drift_pool(), outdated("old"), deployment("web", ["old"]))
    world.provider.launch_delay = 10
    await world.start(Settings(launch_timeout=120))
    await world.advance(5)
    lag(world, kinds.NODE, 500)
    await world.until(lambda: times(world, "ready"))
    world.add(pod("settler", world.timeline.find("ready")[0]["node"]))
    await world.until(lambda: rollbacks(world))
    assert len(world.nodes) == 2
    assert not world.timeline.find("killed")
