import pytest

from ebbtide.model import keys
from ebbtide.model.kinds import NODE, POD
from ebbtide.model.selectors import Taint
from ebbtide_adapters.testing import daemonset, deployment, node, statefulset
from tests.support.observer import watching
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

LEAVING = Taint(keys.DISRUPTED, "NoSchedule")


def live(seen):
    return {name: pod for name, pod in seen.objects.items() if "deletionTimestamp" not in pod["metadata"]}


def placements(seen):
    return sorted(pod["spec"].get("nodeName", "") for pod in live(seen).values())


def owners(pod):
    return [owner["name"] for owner in pod["metadata"].get("ownerReferences") or []]


def reasons(pod):
    return [condition.get("reason") for condition in pod["status"].get("conditions", [])]


async def evict(cluster, seen, name):
    await eventually(lambda: seen.current)
    uid = seen.objects[name]["metadata"]["uid"]
    await cluster.evict("default", name, uid=uid)
    return uid


async def relabel(cluster, name, labels):
    await cluster.patch(POD, name, {"metadata": {"labels": labels}}, namespace="default")


async def test_a_replica_is_recreated_while_the_evicted_one_still_stops_and_waits_for_a_node(start):
    web = deployment("web", ["a"], grace=300)
    cluster = start(node("a", taints=[LEAVING]), node("b", taints=[LEAVING]), web, controllers=True, scheduler=True)
    async with watching(cluster, POD) as seen:
        await evict(cluster, seen, "web-0")
        (successor,) = await eventually(lambda: [pod for pod in live(seen).values() if "Unschedulable" in reasons(pod)])
        assert owners(successor) == owners(seen.objects["web-0"])
        await cluster.patch(NODE, "b", {"spec": {"taints": None}})
        await eventually(lambda: placements(seen) == ["b"])


async def test_a_stateful_pod_returns_under_its_name_once_it_has_stopped(start):
    database = statefulset("db", ["a"], grace=300)
    cluster = start(node("a", taints=[LEAVING]), node("b"), database, controllers=True, scheduler=True)
    async with watching(cluster, POD) as seen:
        uid = await evict(cluster, seen, "db-0")
        await cluster.delete(POD, "db-0", namespace="default", uid=uid, grace=0)
        await eventually(lambda: placements(seen) == ["b"])
    assert list(seen.objects) == ["db-0"] and seen.objects["db-0"]["metadata"]["uid"] != uid


async def test_daemons_fill_a_new_node_and_return_to_a_tainted_one_that_they_tolerate(start):
    cluster = start(node("a", taints=[LEAVING]), daemonset("logs", ["a"]), controllers=True, scheduler=True)
    async with watching(cluster, POD) as seen:
        await cluster.create(NODE, node("b"))
        await eventually(lambda: placements(seen) == ["a", "b"])
        await cluster.delete(POD, "logs-a", namespace="default", grace=0)
        await eventually(lambda: "logs-a" not in seen.objects and placements(seen) == ["a", "b"])


async def test_a_replica_set_releases_a_pod_without_its_hash_and_takes_it_back_with_it(start):
    cluster = start(node("a"), deployment("web", ["a"]), controllers=True, scheduler=True)
    async with watching(cluster, POD) as seen:
        await eventually(lambda: seen.current)
        original = seen.objects["web-0"]
        await relabel(cluster, "web-0", {keys.TEMPLATE_HASH: None})
        await eventually(lambda: not owners(seen.objects["web-0"]) and placements(seen) == ["a", "a"])

        # With one pod too many, the ReplicaSet gives up the one that is not Ready.
        await relabel(cluster, "web-0", original["metadata"]["labels"])
        await eventually(lambda: list(live(seen)) == ["web-0"] and owners(seen.objects["web-0"]) == owners(original))
