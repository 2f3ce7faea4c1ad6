import pytest

from ebbtide.model.kinds import PDB, POD
from ebbtide.ports import Conflict, EvictionRefused
from ebbtide_adapters.testing import deployment, node, pdb, pod
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

WEB = {"app": "web"}


async def evict(cluster, name, namespace="default", **options):
    uid = (await cluster.get(POD, name, namespace=namespace))["metadata"]["uid"]
    await cluster.evict(namespace, name, uid=uid, **options)


async def refused(cluster, name, namespace="default"):
    try:
        await evict(cluster, name, namespace)
    except EvictionRefused:
        return True
    return False


async def status_of(cluster, name="web"):
    return (await cluster.get(PDB, name, namespace="default"))["status"]


@pytest.fixture
def start_with_budgets(start):
    """Returns the Cluster once its own controller has worked out every PDB's status."""

    async def start_and_settle(*manifests, budgets):
        cluster = start(node("a"), *manifests, controllers=True)
        for budget in budgets:
            await cluster.create(PDB, {key: part for key, part in budget.items() if key != "status"})

        async def settled():
            return all(found.get("status", {}).get("observedGeneration") for found in await cluster.list(PDB))

        await eventually(settled)
        return cluster

    return start_and_settle


async def test_an_eviction_marks_the_pod_and_begins_its_grace_period(start):
    cluster = start(node("a"), pod("own", "a", grace=300), pod("capped", "a", grace=300))
    await evict(cluster, "own")
    await evict(cluster, "capped", grace=100)
    await evict(cluster, "own")
    pods = {found["metadata"]["name"]: found for found in await cluster.list(POD)}
    assert [pods[name]["metadata"]["deletionGracePeriodSeconds"] for name in ("own", "capped")] == [300, 100]
    marks = [found for found in pods["own"]["status"]["conditions"] if found["type"] == "DisruptionTarget"]
    assert [(mark["status"], mark["reason"]) for mark in marks] == [("True", "EvictionByEvictionAPI")]


async def test_an_eviction_spares_a_namesake(start):
    cluster = start(node("a"), pod("p", "a"))
    with pytest.raises(Conflict):
        await cluster.evict("default", "p", uid="its-predecessor")
    assert "deletionTimestamp" not in (await cluster.get(POD, "p", namespace="default"))["metadata"]


async def test_unbound_and_finished_pods_go_at_once(start):
    cluster = start(node("a"), pod("unbound"), pod("done", "a", phase="Succeeded"))
    await evict(cluster, "unbound")
    await evict(cluster, "done")
    assert not await cluster.list(POD)


async def test_a_budget_is_spent_by_an_eviction_and_restored_by_a_ready_successor(start_with_budgets):
    cluster = await start_with_budgets(deployment("web", ["a"] * 3, grace=300), budgets=[pdb("web")])
    await evict(cluster, "web-0")
    assert (await status_of(cluster))["disruptionsAllowed"] == 0
    with pytest.raises(EvictionRefused, match="web"):
        await evict(cluster, "web-1")

    async def successors():
        return [found for found in await cluster.list(POD) if found["metadata"]["name"].startswith("web-r")]

    async def restored():
        return (await status_of(cluster))["disruptionsAllowed"] == 1

    (successor,) = await eventually(successors)
    assert await refused(cluster, "web-1")
    ready = {"status": pod("any", "a")["status"]}
    await cluster.patch(POD, successor["metadata"]["name"], ready, namespace="default", subresource="status")
    await eventually(restored)
    assert not await refused(cluster, "web-1")


async def test_allowances_round_percentages_up_and_need_a_controller_to_count_against(start_with_budgets):
    expected = {
        "a": ({"max_unavailable": "30%"}, 2),
        "b": ({"min_available": "50%"}, 2),
        "c": ({"min_available": 4}, 1),
        "d": ({"min_available": 9}, 0),
        "e": ({"max_unavailable": 0}, 0),
        "f": ({"max_unavailable": "100%"}, 5),
    }
    bare = [pod(f"bare-{number}", "a", labels={"app": "bare"}) for number in range(3)]
    budgets = [pdb("web", name=name, **limit) for name, (limit, _) in expected.items()]
    budgets += [pdb("bare", name="bare-max", max_unavailable=1), pdb("bare", name="bare-min", min_available=1)]
    cluster = await start_with_budgets(deployment("web", ["a"] * 5), bare, budgets=budgets)
    allowed = {found["metadata"]["name"]: found["status"]["disruptionsAllowed"] for found in await cluster.list(PDB)}
    assert allowed == {name: count for name, (_, count) in expected.items()} | {"bare-max": 0, "bare-min": 2}


async def test_budgets_do_not_protect_pending_finished_or_terminating_pods(start_with_budgets):
    pods = [pod(phase.lower(), "a", labels=WEB, phase=phase) for phase in ("Running", "Pending", "Succeeded", "Failed")]
    pods.append(pod("terminating", "a", labels=WEB, grace=300))
    cluster = await start_with_budgets(pods, budgets=[pdb("web", min_available=9)])
    await cluster.delete(POD, "terminating", namespace="default")
    assert [name for name in (found["metadata"]["name"] for found in pods) if await refused(cluster, name)] == [
        "running"
    ]


async def test_a_running_pod_under_two_budgets_is_refused_however_generous_they_are(start_with_budgets):
    pods = [pod("running", "a", labels=WEB), pod("pending", "a", labels=WEB, phase="Pending")]
    cluster = await start_with_budgets(pods, budgets=[pdb("web", name=name, min_available=0) for name in "xy"])
    with pytest.raises(EvictionRefused, match="more than one"):
        await evict(cluster, "running")
    assert not await refused(cluster, "pending")


async def test_an_empty_selector_covers_its_whole_namespace_and_a_missing_one_nothing(start_with_budgets):
    everything = pdb("all", min_available=9, selector={})
    nothing = pdb("none", min_available=9, namespace="shop")
    del nothing["spec"]["selector"]
    cluster = await start_with_budgets(pod("p", "a"), pod("p", "a", namespace="shop"), budgets=[everything, nothing])
    assert await refused(cluster, "p")
    assert not await refused(cluster, "p", "shop")


async def test_an_unready_pod_leaves_for_free_if_the_budget_is_met_or_always_allows_it(start_with_budgets):
    budgets = [
        pdb("met", min_available=1),
        pdb("unmet", min_available=2),
        pdb("always", min_available=2, unhealthyPodEvictionPolicy="AlwaysAllow"),
    ]
    apps = ("met", "unmet", "always")
    pods = [pod(f"{app}-{int(up)}", "a", labels={"app": app}, ready=up) for app in apps for up in (False, True)]
    cluster = await start_with_budgets(pods, budgets=budgets)
    assert [app for app in apps if await refused(cluster, f"{app}-0")] == ["unmet"]
    assert all([await refused(cluster, f"{app}-1") for app in apps])


async def test_an_unready_pod_is_charged_to_a_budget_that_asks_for_no_healthy_pod(start_with_budgets):
    only = pod("only", "a", labels=WEB, ready=False)
    cluster = await start_with_budgets(only, budgets=[pdb("web", min_available=0)])
    assert await refused(cluster, "only")


async def test_a_budget_whose_status_is_behind_its_spec_refuses(start):
    cluster = start(node("a"), deployment("web", ["a"] * 3), pdb("web"))
    await cluster.patch(PDB, "web", {"spec": {"maxUnavailable": 2}}, namespace="default")
    assert await refused(cluster, "web-0")
