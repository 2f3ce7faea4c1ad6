import copy
from functools import partial

import anyio
import pytest

from ebbtide.model.errors import InputError
from ebbtide.model.kinds import CONFIG_MAP, DEPLOYMENT, EVENT, NODE, PDB, POD, Kind
from ebbtide.ports import ClusterError, Conflict, EvictionRefused, Forbidden, NotFound
from ebbtide_adapters.fake import MemoryCluster
from ebbtide_adapters.testing import deployment, flatten, manifest, node, pdb, pod
from tests.support.memory import Transcript, condition, evict

pytestmark = pytest.mark.ebbtide


async def test_a_patch_merges_and_changes_no_manifest_that_was_handed_out():
    given = node("a", labels={"keep": "1", "drop": "1"})
    pristine, cluster = copy.deepcopy(given), MemoryCluster([given])
    before = await cluster.get(NODE, "a")
    after = await cluster.patch(NODE, "a", {"metadata": {"labels": {"drop": None, "new": "1"}}})
    assert after["metadata"]["labels"].keys() ^ before["metadata"]["labels"].keys() == {"drop", "new"}
    assert given == pristine


async def test_a_stale_resource_version_conflicts_and_an_idle_patch_makes_none_stale():
    cluster = MemoryCluster([node("a")])
    version = (await cluster.get(NODE, "a"))["metadata"]["resourceVersion"]
    await cluster.patch(NODE, "a", {"spec": {"unschedulable": None}})
    cordon = {"metadata": {"resourceVersion": version}, "spec": {"unschedulable": True}}
    await cluster.patch(NODE, "a", cordon)
    with pytest.raises(Conflict):
        await cluster.patch(NODE, "a", cordon)


async def test_status_and_the_rest_are_patched_apart_and_only_the_spec_raises_the_generation():
    kind = Kind("example.com/v1", "Widget", "widgets", namespaced=True)
    cluster = MemoryCluster()
    await cluster.create(kind, manifest(kind, "w", spec={"size": 1}, status={"size": 1}))
    main = await cluster.patch(kind, "w", {"spec": {"size": 2}, "status": {"size": 2}})
    assert "status" not in main
    status = await cluster.patch(kind, "w", {"spec": {"size": 3}, "status": {"size": 3}}, subresource="status")
    assert (status["spec"], status["status"], status["metadata"]["generation"]) == ({"size": 2}, {"size": 3}, 2)


async def test_the_scale_subresource_reads_and_sets_replicas():
    cluster = MemoryCluster(flatten(node("a"), deployment("web", ["a"])))
    scale = await cluster.patch(DEPLOYMENT, "web", {"spec": {"replicas": 4}}, subresource="scale")
    assert (scale["kind"], scale["spec"], scale["status"]) == ("Scale", {"replicas": 4}, {"replicas": 1})
    with pytest.raises(NotFound):
        await cluster.get(NODE, "a", subresource="scale")


async def test_a_name_is_taken_once_and_its_next_owner_has_another_uid():
    cluster, settings = MemoryCluster(), manifest(CONFIG_MAP, "c")
    uid = (await cluster.create(CONFIG_MAP, settings))["metadata"]["uid"]
    with pytest.raises(Conflict):
        await cluster.create(CONFIG_MAP, settings)
    await cluster.delete(CONFIG_MAP, "c", uid=uid)
    await cluster.create(CONFIG_MAP, settings)
    with pytest.raises(Conflict):
        await cluster.delete(CONFIG_MAP, "c", uid=uid)


async def test_a_finalizer_holds_a_deleted_object_until_it_is_removed():
    cluster = MemoryCluster([node("a")])
    await cluster.patch(NODE, "a", {"metadata": {"finalizers": ["example.com/hold"]}})
    await cluster.delete(NODE, "a")
    assert "deletionTimestamp" in (await cluster.get(NODE, "a"))["metadata"]
    await cluster.patch(NODE, "a", {"metadata": {"finalizers": None}})
    assert await cluster.list(NODE) == []


@pytest.mark.parametrize(
    ("kind", "name", "patch"),
    [
        (NODE, "a", {"metadata": {"labels": {"why": "not a label"}}}),
        (NODE, "a", {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}] * 2}}),
        (POD, "web-0", {"spec": {"nodeName": "b"}}),
        (DEPLOYMENT, "web", {"spec": {"replicas": -1}}),
    ],
)
async def test_what_the_api_server_would_refuse_is_refused(kind, name, patch):
    with pytest.raises(ClusterError, match="invalid"):
        await MemoryCluster(flatten(node("a"), deployment("web", ["a"]))).patch(kind, name, patch)


def test_a_malformed_object_is_an_input_error_that_names_it():
    broken = pdb("web", selector={"matchExpressions": [{"key": "app", "operator": "Like"}]})
    with pytest.raises(InputError, match="PodDisruptionBudget web"):
        MemoryCluster([broken])


def test_a_grace_period_that_is_no_number_is_refused_on_loading():
    with pytest.raises(InputError, match=r"Pod p: spec\.terminationGracePeriodSeconds"):
        MemoryCluster([pod("p", "a", grace="soon")])


async def test_a_snapshot_that_the_api_server_would_have_refused_still_runs(world):
    world.add(node("a", labels={"rack": "row 1"}), deployment("Web", ["a"], labels={"version": 2}))
    await world.cluster.patch(NODE, "a", {"metadata": {"labels": {"checked": "true"}}})
    await evict(world, "Web-0")
    await world.advance(60)
    assert [found["metadata"]["labels"]["version"] for found in world.pods.values()] == ["2"]


async def test_lists_select_by_namespace_and_field():
    cluster = MemoryCluster([pod("p", "a"), pod("q", "b"), pod("r", "a", namespace="other")])

    async def names(**scope):
        return [found["metadata"]["name"] for found in await cluster.list(POD, **scope)]

    assert await names(fields={"spec.nodeName": "a"}) == ["p", "r"]
    assert await names(namespace="default", fields={"spec.nodeName": "a"}) == ["p"]
    assert await names(fields={"metadata.name": "q"}) == ["q"]
    with pytest.raises(ClusterError, match=r"spec\.hostname"):
        await names(fields={"spec.hostname": "a"})


async def test_a_watch_lists_and_then_follows_what_it_selects():
    cluster, watcher = MemoryCluster([pod("p", "a"), pod("elsewhere", "b")]), Transcript()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(cluster.watch, POD, watcher, fields={"spec.nodeName": "a"}))
        await anyio.sleep(1)
        for name in ("p", "elsewhere"):
            await cluster.delete(POD, name, grace=0)
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert watcher.heard == ["listing", "changed p", "synced", "changed p", "deleted p"]


async def test_events_expire_after_an_hour(world):
    await world.cluster.create(EVENT, manifest(EVENT, "e"))
    await world.advance(3599)
    assert len(await world.cluster.list(EVENT)) == 1
    await world.advance(2)
    assert await world.cluster.list(EVENT) == []


def _budget(spec=None, generation=1, **status):
    budget = pdb("web", **(spec or {}))
    budget["metadata"]["generation"] = generation
    return budget | {"status": {"observedGeneration": 1, "disruptionsAllowed": 0, **status}}


@pytest.mark.parametrize(
    ("state", "budgets", "refusal"),
    [
        ({}, [], None),
        ({}, [_budget(disruptionsAllowed=1)], None),
        ({}, [_budget()], EvictionRefused),
        ({}, [_budget(disruptionsAllowed=-1)], Forbidden),
        ({}, [_budget(disruptionsAllowed=1, disruptedPods=dict.fromkeys(map(str, range(2001))))], Forbidden),
        ({}, [_budget(disruptionsAllowed=1, generation=2)], EvictionRefused),
        ({}, [_budget(disruptionsAllowed=1), pdb("web", name="twin")], EvictionRefused),
        ({}, [_budget({"selector": None})], None),
        ({}, [_budget({"selector": {}})], EvictionRefused),
        ({}, [_budget({"namespace": "other"})], None),
        ({"phase": "Pending"}, [_budget(), pdb("web", name="twin")], None),
        ({"phase": "Succeeded"}, [_budget()], None),
        ({"ready": False}, [_budget({"unhealthyPodEvictionPolicy": "AlwaysAllow"})], None),
        ({}, [_budget({"unhealthyPodEvictionPolicy": "AlwaysAllow"})], EvictionRefused),
        ({"ready": False}, [_budget(currentHealthy=2, desiredHealthy=2)], None),
        ({"ready": False}, [_budget(currentHealthy=1, desiredHealthy=2)], EvictionRefused),
        ({"ready": False}, [_budget(currentHealthy=0, desiredHealthy=0)], EvictionRefused),
    ],
)
async def test_evictions_follow_the_rules_of_budgets(state, budgets, refusal):
    target = pod("p", "a", labels={"app": "web"}, **state)
    cluster = MemoryCluster([target, *budgets])
    attempt = cluster.evict("default", "p", uid=target["metadata"]["uid"])
    if refusal:
        with pytest.raises(refusal):
            await attempt
    else:
        await attempt
    assert len(cluster.timeline.find("evict")) == (refusal is None)


async def test_an_eviction_is_charged_once_and_only_for_that_very_pod():
    target = pod("p", "a", labels={"app": "web"})
    cluster = MemoryCluster([target, pdb("web", max_unavailable=2)])
    with pytest.raises(Conflict):
        await cluster.evict("default", "p", uid="another")
    with pytest.raises(NotFound):
        await cluster.evict("default", "q", uid="another")
    for _ in range(2):
        await cluster.evict("default", "p", uid=target["metadata"]["uid"])
    status = (await cluster.get(PDB, "web"))["status"]
    assert (status["disruptionsAllowed"], list(status["disruptedPods"])) == (1, ["p"])
    assert condition(await cluster.get(POD, "p"), "DisruptionTarget")["status"] == "True"


async def test_a_second_deletion_may_shorten_the_grace_period_but_not_lengthen_it(world):
    world.add(node("a"), pod("p", "a", grace=100))
    await evict(world, "p")
    await world.cluster.delete(POD, "p", grace=10)
    await world.cluster.delete(POD, "p", grace=50)
    await world.advance(200)
    assert [event["t"] for event in world.timeline.find("stopped")] == [10]
