"""Room that other pods need, and nodes launched for pods that have none."""

import pytest

from ebbtide import Settings
from ebbtide.model import keys, kinds
from ebbtide.model.selectors import Taint
from ebbtide_adapters.testing import anti_affinity, deployment, node, pod, pool
from tests.execution.scenes import serving, set_taints
from tests.support.deciding import changed, plan, spare


def test_room_is_left_for_a_pending_pod_that_could_be_bound():
    objects = pool(), node("a", "small"), spare(instance_type="medium"), deployment("web", ["a"], cpu=2)
    assert "a" in plan(*objects).going
    assert not plan(*objects, pod("waiting", cpu=3)).going
    assert not plan(*objects, changed(pod("waiting", cpu=3), status={"nominatedNodeName": "spare"})).going


@pytest.mark.parametrize("waiting", [pod("huge", cpu=100), pod("gated", cpu=3, schedulingGates=[{"name": "quota"}])])
def test_a_pending_pod_that_cannot_be_bound_holds_nothing(waiting):
    nodes = node("a", "small"), node("idle", "small", taints=[Taint("x", "NoSchedule")]), spare(instance_type="medium")
    assert sorted(plan(pool(), nodes, deployment("web", ["a"], cpu=2), waiting).going) == ["a", "idle"]


def test_no_plan_counts_on_preempting_a_pod():
    workloads = deployment("web", ["a"], cpu=2, priority=1000), deployment("filler", ["spare"], cpu=15, priority=-5)
    assert not plan(pool(), node("a", "small"), spare(), workloads).going


def test_as_many_empty_nodes_stay_as_pending_pods_need():
    decided = plan(pool(), map(node, "abcd"), deployment("web", [None, None], cpu=3))
    (staying, _) = decided.verdicts.keys() - decided.going.keys()
    assert decided.blocker(staying, "Needed").pod.startswith("default/web-")


def test_an_empty_node_goes_if_the_pending_pod_has_room_elsewhere():
    assert "a" in plan(pool(), node("a", "xlarge"), spare(instance_type="small"), pod("waiting", cpu=1)).going


def test_an_empty_node_stays_for_the_pods_of_a_node_that_someone_else_drains():
    theirs = spare("theirs", taints=[Taint("ToBeDeletedByClusterAutoscaler", "NoSchedule", "1")])
    assert plan(pool(), node("a"), theirs, deployment("web", ["theirs"])).codes("a") == ["Needed"]


@pytest.mark.ebbtide
@pytest.mark.parametrize(("scale_up", "launches"), [(False, 0), (True, 1)])
async def test_a_pending_pod_that_we_did_not_displace_gets_a_node_only_with_scale_up(world, scale_up, launches):
    world.add(pool(budgets=[{"nodes": "0"}]))
    await world.start(Settings(scale_up=scale_up))
    for name, cpu in {"one": 1, "two": 1, "impossible": 100}.items():
        await world.cluster.create(kinds.POD, pod(name, cpu=cpu))
    await world.settle()
    assert world.timeline.launches == launches
    assert sum("nodeName" in member["spec"] for member in world.pods.values()) == 2 * launches


@pytest.mark.ebbtide
async def test_scale_up_stays_within_the_pools_limits(world):
    world.add(pool(limits={"cpu": "8"}), deployment("web", [None] * 5, cpu=4))
    await world.start(Settings(scale_up=True))
    await world.settle()
    assert sum("nodeName" in member["spec"] for member in world.pods.values()) == 2


@pytest.mark.ebbtide
async def test_scale_up_buys_nothing_for_the_pods_that_would_stay_pending(world):
    world.add(pool(consolidate_after="10m"), deployment("web", [None] * 5, anti_affinity("web", keys.ZONE)))
    await world.start(Settings(scale_up=True))
    await world.advance(80)
    assert world.timeline.launches == sum("nodeName" in member["spec"] for member in world.pods.values()) == 3


@pytest.mark.ebbtide
async def test_a_node_that_keeps_a_startup_taint_delays_scale_up_only_for_the_launch_timeout(world):
    world.add(pool(), deployment("first", [None], cpu=1.5))
    await world.start(Settings(scale_up=True, launch_timeout=100))
    await world.advance(80)
    [stuck] = world.nodes
    await set_taints(world, stuck, lambda taints: [*taints, {"key": "readiness.k8s.io/cni", "effect": "NoSchedule"}])
    world.add(deployment("second", [None], cpu=1.5))
    await world.until(lambda: serving(world, "second"), within=200)
    assert world.timeline.launches == 2
