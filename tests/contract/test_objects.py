import pytest

from ebbtide.model.kinds import CONFIG_MAP, DEPLOYMENT, NODE, POD
from ebbtide.ports import ClusterError, Conflict, NotFound
from ebbtide_adapters.testing import deployment, node, pod
from tests.support.observer import watching
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio


def names(manifests):
    return sorted(manifest["metadata"]["name"] for manifest in manifests)


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"}, "data": data}


async def test_an_object_can_be_created_once_read_and_deleted(start):
    cluster = start()
    created = await cluster.create(CONFIG_MAP, config_map("a", colour="red"))
    assert {"uid", "resourceVersion", "creationTimestamp"} <= set(created["metadata"])
    assert await cluster.get(CONFIG_MAP, "a", namespace="default") == created
    with pytest.raises(Conflict):
        await cluster.create(CONFIG_MAP, config_map("a"))

    await cluster.delete(CONFIG_MAP, "a", namespace="default")
    again = await cluster.create(CONFIG_MAP, config_map("a"))
    assert again["metadata"]["uid"] != created["metadata"]["uid"]


async def test_a_generated_name_is_new_each_time(start):
    cluster, template = start(), config_map("") | {"metadata": {"generateName": "note-", "namespace": "default"}}
    first, second = names([await cluster.create(CONFIG_MAP, template) for _ in range(2)])
    assert first != second and first.startswith("note-")


async def test_every_call_on_a_missing_object_is_not_found(start):
    cluster = start()
    with pytest.raises(NotFound):
        await cluster.get(NODE, "absent")
    with pytest.raises(NotFound):
        await cluster.patch(NODE, "absent", {"metadata": {"labels": {"a": "b"}}})
    with pytest.raises(NotFound):
        await cluster.delete(NODE, "absent")
    with pytest.raises(NotFound):
        await cluster.evict("default", "absent", uid="u")


async def test_a_patch_merges_maps_removes_nulls_and_replaces_lists(start):
    cluster = start(node("a", labels={"keep": "1", "drop": "1"}))
    old, new = ({"key": key, "effect": "NoSchedule"} for key in ("old", "new"))
    await cluster.patch(NODE, "a", {"spec": {"taints": [old]}})
    patch = {"metadata": {"labels": {"drop": None, "add": "2"}}, "spec": {"taints": [new]}}
    patched = await cluster.patch(NODE, "a", patch)
    assert [patched["metadata"]["labels"].get(key) for key in ("keep", "drop", "add")] == ["1", None, "2"]
    assert patched["spec"] == {"providerID": "fake://a", "taints": [new]}


async def test_a_resource_version_in_a_patch_is_a_precondition(start):
    cluster = start(config_map("a"))
    version = (await cluster.get(CONFIG_MAP, "a", namespace="default"))["metadata"]["resourceVersion"]

    async def claim(holder):
        patch = {"metadata": {"resourceVersion": version}, "data": {"holder": holder}}
        await cluster.patch(CONFIG_MAP, "a", patch, namespace="default")

    await claim("first")
    with pytest.raises(Conflict):
        await claim("second")
    assert (await cluster.get(CONFIG_MAP, "a", namespace="default"))["data"] == {"holder": "first"}


async def test_a_patch_that_changes_nothing_keeps_the_version(start):
    cluster = start(node("a", labels={"same": "1"}))
    before = await cluster.get(NODE, "a")
    after = await cluster.patch(NODE, "a", {"metadata": {"labels": {"same": "1"}}})
    assert after["metadata"]["resourceVersion"] == before["metadata"]["resourceVersion"]


async def test_a_uid_in_a_patch_keeps_it_from_a_namesake(start):
    cluster = start(node("a"))
    with pytest.raises(ClusterError):
        await cluster.patch(NODE, "a", {"metadata": {"uid": "another", "labels": {"x": "1"}}})
    assert "x" not in (await cluster.get(NODE, "a"))["metadata"]["labels"]


async def test_status_and_spec_are_written_separately(start):
    cluster = start(node("a"))
    both = {"spec": {"unschedulable": True}, "status": {"allocatable": {"pods": "7"}}}
    patched = await cluster.patch(NODE, "a", both, subresource="status")
    assert patched["status"]["allocatable"]["pods"] == "7" and "unschedulable" not in patched["spec"]
    patched = await cluster.patch(NODE, "a", both | {"status": {"allocatable": {"pods": "9"}}})
    assert patched["status"]["allocatable"]["pods"] == "7" and patched["spec"]["unschedulable"]


async def test_the_scale_subresource_changes_replicas_and_the_generation(start):
    cluster, web = start(node("a"), deployment("web", ["a"])), {"name": "web", "namespace": "default"}
    before = await cluster.get(DEPLOYMENT, **web)
    await cluster.patch(DEPLOYMENT, patch={"spec": {"replicas": 3}}, subresource="scale", **web)
    assert (await cluster.get(DEPLOYMENT, subresource="scale", **web))["spec"] == {"replicas": 3}
    after = await cluster.get(DEPLOYMENT, **web)
    assert after["spec"]["replicas"] == 3
    assert after["metadata"]["generation"] == before["metadata"].get("generation", 1) + 1


async def test_a_delete_with_another_uid_is_a_conflict(start):
    cluster = start(node("a"))
    with pytest.raises(Conflict):
        await cluster.delete(NODE, "a", uid="another")
    await cluster.delete(NODE, "a", uid=(await cluster.get(NODE, "a"))["metadata"]["uid"])
    assert not await cluster.list(NODE)


async def test_a_finalizer_holds_a_deleted_object(start):
    cluster = start(node("a"))
    await cluster.patch(NODE, "a", {"metadata": {"finalizers": ["example.com/hold"]}})
    await cluster.delete(NODE, "a")
    assert "deletionTimestamp" in (await cluster.get(NODE, "a"))["metadata"]
    await cluster.patch(NODE, "a", {"metadata": {"finalizers": None}})
    assert not await cluster.list(NODE)


async def test_deleting_a_pod_again_can_only_shorten_its_grace_period(start):
    cluster = start(node("a"), pod("p", "a", grace=300))
    for asked, granted in [(None, 300), (900, 300), (200, 200)]:
        await cluster.delete(POD, "p", namespace="default", grace=asked)
        assert (await cluster.get(POD, "p", namespace="default"))["metadata"]["deletionGracePeriodSeconds"] == granted
    await cluster.delete(POD, "p", namespace="default", grace=0)
    assert not await cluster.list(POD)


async def test_a_list_is_narrowed_by_namespace_and_fields(start):
    cluster = start(node("a"), node("b"), pod("p", "a"), pod("q", "b"), pod("r", "a", namespace="shop"), pod("s"))
    everything = await cluster.list(POD)
    assert names(everything) == ["p", "q", "r", "s"]
    assert {(found["apiVersion"], found["kind"]) for found in everything} == {("v1", "Pod")}
    assert names(await cluster.list(POD, namespace="shop")) == ["r"]
    assert names(await cluster.list(POD, fields={"spec.nodeName": "a"})) == ["p", "r"]
    assert names(await cluster.list(POD, fields={"spec.nodeName": ""})) == ["s"]
    assert names(await cluster.list(POD, fields={"spec.nodeName": "a", "metadata.name": "q"})) == []
    assert names(await cluster.list(NODE, fields={"metadata.name": "b"})) == ["b"]
    assert names(await cluster.list(NODE, fields={"metadata.name": "b,metadata.name=b"})) == []


async def test_a_watch_lists_and_then_reports_changes_in_order(start):
    cluster = start(node("a"))
    async with watching(cluster, NODE) as seen:
        await eventually(lambda: seen.current)
        await cluster.create(NODE, node("b"))
        await cluster.patch(NODE, "b", {"metadata": {"labels": {"x": "1"}}})
        await cluster.delete(NODE, "a")
        await eventually(lambda: "a" not in seen.objects)
    assert seen.calls == ["listing", "changed a", "synced", "changed b", "changed b", "deleted a"]
    assert seen.objects["b"]["metadata"]["labels"]["x"] == "1"


async def test_a_narrowed_watch_hears_of_nothing_else(start):
    cluster = start(config_map("other"))
    async with watching(cluster, CONFIG_MAP, namespace="default", fields={"metadata.name": "mine"}) as seen:
        await eventually(lambda: seen.current)
        await cluster.delete(CONFIG_MAP, "other", namespace="default")
        await cluster.create(CONFIG_MAP, config_map("") | {"metadata": {"name": "mine", "namespace": "kube-system"}})
        await cluster.create(CONFIG_MAP, config_map("mine", ours="yes"))
        await eventually(lambda: seen.objects.get("mine", {}).get("data"))
    assert seen.calls == ["listing", "synced", "changed mine"]
