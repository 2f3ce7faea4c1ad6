"""What counts as drift, and that drift never depends on consolidation."""

import pytest

from ebbtide import Settings
from ebbtide.model import keys, kinds
from ebbtide.model.units import format_time
from ebbtide_adapters.fake.simulation import simulate
from ebbtide_adapters.testing import NOW, catalog, daemonset, deployment, flatten, manifest, node, pool, requirement
from tests.support.deciding import (
    HOUR,
    MINUTE,
    PROTECTED,
    current,
    drifted,
    first,
    methods_used,
    plan,
    rolling_pool,
    spare,
    tainted_at,
)

ONE = [{"nodes": "1"}]


def claim(name, hours):
    drift = {
        "type": "Drifted",
        "status": "True",
        "reason": "AMI",
        "lastTransitionTime": format_time(NOW - hours * HOUR),
    }
    return manifest(kinds.NODE_CLAIM, name, status={"nodeName": name, "conditions": [drift]})


CLAIMS = claim("a", 1), claim("b", 3), claim("c", 2)


def drift_of(rules, labels=None, **options):
    """Why an empty node with these labels is drifted under one requirement, and whether it goes for that."""
    decided = plan(pool(requirements=[rules], consolidate_after="Never"), node("a", labels=labels), **options)
    assert bool(decided.verdicts["a"].drift) == ("a" in decided.going)
    return decided.verdicts["a"].drift


@pytest.mark.parametrize(
    ("operator", "values", "label", "is_drifted"),
    [
        ("In", ["1", "2"], "2", False),
        ("In", ["1", "2"], "3", True),
        ("In", ["1"], None, True),
        ("NotIn", ["1"], "1", True),
        ("NotIn", ["1"], None, False),
        ("Exists", [], None, True),
        ("DoesNotExist", [], "1", True),
        ("Gt", ["4"], "4", True),
        ("Gte", ["4"], "4", False),
        ("Lt", ["4"], "4", True),
        ("Lte", ["4"], "4", False),
        ("Gt", ["4"], "many", True),
    ],
)
def test_a_node_whose_labels_break_a_requirement_is_drifted(operator, values, label, is_drifted):
    detail = drift_of(requirement("tier", *values, operator=operator), {"tier": label} if label else None)
    assert ("tier" in detail) == is_drifted


def test_a_label_that_only_the_cloud_could_set_is_an_error_of_the_pool():
    rules = requirement("karpenter.k8s.aws/instance-hypervisor", "nitro")
    assert not drift_of(rules)
    (warning,) = plan(pool(requirements=[rules])).warnings
    assert "instance-hypervisor" in warning


@pytest.mark.parametrize("offerings", [None, []], ids=["catalog", "no catalog"])
@pytest.mark.parametrize(
    "rules",
    [requirement("team", "${TEAM}"), requirement(keys.ZONE, "${ZONE}"), requirement(keys.ZONE, "${A}", "zone-b")],
)
def test_an_unrendered_placeholder_drifts_no_node(rules, offerings):
    assert not drift_of(rules, offerings=offerings)


@pytest.mark.parametrize("options", [{"requirements": [requirement("team", "${TEAM}")]}, {"labels": {"t": "${TEAM}"}}])
def test_nothing_is_launched_with_an_unrendered_placeholder_as_a_label(options):
    decided = plan(pool(**options), node("a", "xlarge"), deployment("web", ["a"]))
    assert "unrendered" in decided.blocker("a", "CannotLaunch").detail


def test_a_template_does_not_drift_a_node_that_we_did_not_launch():
    theirs = node("a", annotations={"karpenter.sh/nodepool-hash": "123"})
    assert not plan(pool(labels={"team": "new"}, consolidate_after="Never"), theirs).going


def test_nodeclaims_say_which_nodes_are_drifted_and_for_how_long():
    decided = plan(pool(budgets=ONE), map(node, "abc"), CLAIMS, deployment("web", list("abc")))
    assert decided.going == {"b": "drift"}
    assert "AMI" in decided.commands[0].detail


@pytest.mark.ebbtide
async def test_a_changed_template_rolls_the_nodes_that_we_launched_once(world):
    world.add(rolling_pool(consolidate_after="Never"), drifted("a"), deployment("web", ["a"]))
    await world.start()
    await world.settle()
    await world.cluster.patch(kinds.POOL, "default", {"spec": {"weight": 5}})
    await world.settle()
    assert world.timeline.launches == 1
    await world.cluster.patch(kinds.POOL, "default", {"spec": {"template": {"metadata": {"labels": {"team": "x"}}}}})
    await world.settle()
    (survivor,) = world.nodes.values()
    assert (world.timeline.launches, survivor["metadata"]["labels"]["team"]) == (2, "x")


@pytest.mark.ebbtide
async def test_the_provider_can_call_a_node_drifted_and_its_replacement_comes_first(world):
    world.add(pool(consolidate_after="Never"), node("a"), deployment("web", ["a"]))
    await world.start()
    world.provider.mark_drifted("a")
    await world.until(lambda: "a" not in world.nodes)
    assert first(world, "ready") <= first(world, "evict")


@pytest.mark.ebbtide
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"consolidate_after": "Never"}, {}),
        ({"consolidate_after": "100h"}, {}),
        ({"budgets": [{"nodes": "0", "reasons": ["Empty", "Underutilized"]}]}, {}),
        ({}, {"disabled_methods": "emptiness,multi-node,single-node"}),
        ({}, {"validation_period": 100 * HOUR}),
    ],
)
async def test_drift_takes_an_empty_node_itself_however_consolidation_is_held_up(world, options, settings):
    world.add(rolling_pool(**options), drifted("old"), current("new"), daemonset("logs", ["old", "new"]))
    await world.start(Settings(**settings))
    await world.advance(MINUTE)
    assert (methods_used(world), list(world.nodes)) == ({"old": "drift"}, ["new"])


@pytest.mark.ebbtide
async def test_empty_drifted_nodes_go_first_then_the_longest_drifted_and_no_pod_moves_twice(world):
    world.add(rolling_pool(budgets=ONE, consolidate_after="Never"))
    world.add(drifted("a", since=2 * HOUR), drifted("b", since=5 * HOUR), drifted("c", since=3 * HOUR))
    world.add(drifted("y", since=MINUTE), drifted("z", since=2 * MINUTE), deployment("web", list("abc"), cpu=1))
    await world.start()
    await world.settle()
    assert list(tainted_at(world)) == list("zybca")
    assert (world.timeline.evictions, world.timeline.unschedulable_pod_seconds) == (3, 0)


@pytest.mark.ebbtide
async def test_the_order_of_drift_outlives_a_restart(world):
    closed = {"nodes": "0", "schedule": "0 12 * * *", "duration": "1h"}
    world.add(rolling_pool(budgets=[*ONE, closed], consolidate_after="Never"), map(current, "abc"))
    await world.start()
    for name in "bca":
        await world.cluster.patch(kinds.NODE, name, {"metadata": {"labels": {"example.com/generation": "1"}}})
        await world.advance(MINUTE)
    await world.restart()
    await world.until(lambda: not world.nodes, within=2 * HOUR)
    assert list(tainted_at(world)) == list("bca")


def test_a_held_drifted_node_holds_up_no_other():
    nodes = drifted("idle", annotations=PROTECTED), drifted("stuck", since=HOUR), drifted("free"), spare()
    workloads = deployment("huge", ["stuck"], resources={"example.com/dongle": 1}), deployment("web", ["free"])
    assert plan(rolling_pool(budgets=ONE), nodes, workloads).going == {"free": "drift"}


def test_no_plan_counts_on_room_on_a_drifted_or_expired_node():
    for rules in (rolling_pool(), pool(expire_after="20h")):
        outdated = drifted("old", "xlarge", annotations=PROTECTED)
        decided = plan(rules, outdated, current("a", "small", created=NOW - HOUR), deployment("web", ["a"]))
        assert "Outdated" in decided.blocker("a", "NoRoom").detail


@pytest.mark.ebbtide
async def test_the_scheduler_is_told_to_avoid_a_drifted_node_that_has_to_wait(world):
    world.add(rolling_pool(budgets=[{"nodes": "0"}]), drifted("a"), spare())
    await world.start()
    await world.advance(MINUTE)
    assert [(t["key"], t["effect"]) for t in world.nodes["a"]["spec"]["taints"]] == [
        (keys.OUTDATED, "PreferNoSchedule")
    ]
    assert not world.nodes["spare"]["spec"].get("taints")


def test_a_simulation_keeps_the_order_that_nodeclaims_give():
    objects = flatten(pool(budgets=ONE, consolidate_after="Never"), map(node, "abc"), CLAIMS)
    run = simulate(objects, catalog(), Settings(), start=NOW, duration=MINUTE)
    assert [span.command.nodes for span in run.commands] == [("b",), ("c",), ("a",)]
