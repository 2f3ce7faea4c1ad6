"""Which pods hold their node, and how `explain` says so."""

import pytest

from ebbtide.model import kinds
from ebbtide.model.units import format_time
from ebbtide_adapters.testing import NOW, daemonset, deployment, manifest, node, pdb, pod, pool, statefulset
from tests.support.deciding import HOUR, MINUTE, PROTECTED, changed, drifted, plan, rolling_pool, spare

AUTOSCALER = "cluster-autoscaler.kubernetes.io"
SCRATCH = {"volumes": [{"name": "cache", "emptyDir": {}}, {"name": "logs", "hostPath": {"path": "/var/log"}}]}


def beside(*objects, **settings):
    """The plan for node `a` with these objects, next to ample room."""
    return plan(pool(), node("a"), spare(), *objects, **settings)


def web(*rules, **options):
    return deployment("web", ["a"], *rules, **options)


def guard(allowed=0, healthy=1, desired=1, **options):
    return changed(
        pdb("web", allowed=allowed, **options), status={"currentHealthy": healthy, "desiredHealthy": desired}
    )


def test_an_ordinary_pod_holds_nothing():
    assert "a" in beside(web()).going


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("karpenter.sh/do-not-disrupt", "true", "DoNotDisrupt"),
        ("ebbtide.dev/do-not-disrupt", "true", "DoNotDisrupt"),
        (f"{AUTOSCALER}/safe-to-evict", "false", "NotSafeToEvict"),
        (f"{AUTOSCALER}/safe-to-evict", "on-completion", "NotSafeToEvict"),
        ("ebbtide.dev/safe-to-evict", "false", "NotSafeToEvict"),
    ],
)
def test_an_opt_out_holds_the_node_and_is_named_with_its_pod(key, value, code):
    blocker = beside(web(annotations={key: value})).blocker("a", code)
    assert key in blocker.detail
    assert "default/web-0" in blocker.detail
    assert blocker.pod == "default/web-0"
    assert blocker.remedy


@pytest.mark.parametrize("value", ["false", "True", "yes", "", "0s", "-5m", "2d", "23h"])
def test_do_not_disrupt_with_another_value_or_a_spent_duration_is_ignored(value):
    assert "a" in beside(web(annotations={"karpenter.sh/do-not-disrupt": value})).going


def test_a_duration_protects_from_the_start_of_the_pod():
    decided = beside(web(annotations={"karpenter.sh/do-not-disrupt": "1.5h"}, created=NOW - HOUR))
    assert decided.blocker("a", "DoNotDisrupt").until == NOW + 30 * MINUTE


def test_a_duration_protects_a_pod_that_has_not_started():
    *controllers, member = web(annotations={"karpenter.sh/do-not-disrupt": "1m"})
    assert beside(controllers, changed(member, status={"startTime": None})).codes("a") == ["DoNotDisrupt"]


def test_safe_to_evict_does_not_cancel_do_not_disrupt():
    assert beside(web(annotations={**PROTECTED, f"{AUTOSCALER}/safe-to-evict": "true"})).codes("a") == ["DoNotDisrupt"]


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_finished_pod_leaves_its_node_empty_whatever_it_asks(phase):
    assert beside(pod("done", "a", phase=phase, annotations=PROTECTED)).going == {"a": "emptiness"}


def test_a_terminating_pod_leaves_its_node_empty_unless_a_statefulset_will_recreate_it():
    def stopping(objects):
        return [*objects[:-1], changed(objects[-1], metadata={"deletionTimestamp": format_time(NOW + 10)})]

    assert beside(stopping(web(annotations=PROTECTED))).going == {"a": "emptiness"}
    (command,) = beside(stopping(statefulset("db", ["a"]))).commands
    assert command.placements == {"default/db-0": "spare"}


@pytest.mark.parametrize(
    "resident",
    [
        daemonset("logs", ["a"]),
        [*daemonset("logs", ["a"]), pdb("logs", allowed=0)],
        daemonset("logs", ["a"], annotations={f"{AUTOSCALER}/safe-to-evict": "false"}),
        pod("static", "a", annotations={"kubernetes.io/config.mirror": "0a1b"}),
        pod("static", "a", owner=node("a")),
        pod("agent", "a", annotations={f"{AUTOSCALER}/daemonset-pod": "true"}),
    ],
)
def test_daemons_and_mirror_pods_leave_a_node_empty(resident):
    assert beside(resident, drain_priority_config=((0, 60),)).going == {"a": "emptiness"}


def test_do_not_disrupt_counts_on_a_daemon_too():
    assert beside(daemonset("logs", ["a"], annotations=PROTECTED)).codes("a") == ["DoNotDisrupt"]


def test_a_daemons_pdb_holds_an_occupied_node_only_where_the_drain_would_wait_for_it():
    objects = web(), daemonset("logs", ["a"]), pdb("logs", allowed=0)
    assert "a" in beside(*objects).going
    assert beside(*objects, drain_priority_config=((0, 60),)).codes("a") == ["PodDisruptionBudget"]


def test_a_bare_pod_holds_its_node_unless_marked_safe():
    assert beside(pod("debug", "a")).blocker("a", "NoController").pod == "default/debug"
    for prefix in (AUTOSCALER, "ebbtide.dev"):
        assert "a" in beside(pod("debug", "a", annotations={f"{prefix}/safe-to-evict": "true"})).going


def test_an_owner_that_is_no_controller_leaves_a_pod_bare():
    owners = [{"apiVersion": "v1", "kind": "ConfigMap", "name": "notes", "uid": "1"}]
    assert beside(changed(pod("debug", "a"), metadata={"ownerReferences": owners})).codes("a") == ["NoController"]


@pytest.mark.parametrize(
    ("setting", "resident", "code"),
    [
        ("skip_nodes_with_local_storage", web(SCRATCH), "LocalStorage"),
        ("skip_nodes_with_system_pods", web(namespace="kube-system", created=NOW - MINUTE), "SystemPod"),
        (
            "skip_nodes_with_custom_controller_pods",
            pod("worker", "a", owner=manifest(kinds.DEPLOYMENT, "spark") | {"kind": "SparkApplication"}),
            "CustomController",
        ),
    ],
)
def test_cluster_autoscalers_cautions_hold_a_node_only_when_switched_on(setting, resident, code):
    assert "a" in beside(resident).going
    assert beside(resident, **{setting: True}).codes("a") == [code]


@pytest.mark.parametrize(("listed", "goes"), [("cache,logs", True), ("cache", False), ("cache, logs", False)])
def test_safe_local_volumes_must_name_every_one_exactly(listed, goes):
    resident = web(SCRATCH, annotations={f"{AUTOSCALER}/safe-to-evict-local-volumes": listed})
    assert ("a" in beside(resident, skip_nodes_with_local_storage=True).going) == goes


def test_an_empty_dir_in_memory_is_not_local_storage():
    resident = web({"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]})
    assert "a" in beside(resident, skip_nodes_with_local_storage=True).going


def test_a_system_pod_may_go_with_a_pdb_or_after_an_hour():
    young = web(namespace="kube-system", created=NOW - MINUTE)
    assert "a" in beside(young, pdb("web", namespace="kube-system"), skip_nodes_with_system_pods=True).going
    assert "a" in beside(young, now=NOW + HOUR, skip_nodes_with_system_pods=True).going


@pytest.mark.parametrize("toleration", [{"operator": "Exists"}, {"key": "ebbtide.dev/disrupted", "operator": "Exists"}])
def test_a_pod_that_tolerates_our_taint_stays(toleration):
    assert beside(web(tolerations=[toleration])).codes("a") == ["ToleratesDisruption"]


@pytest.mark.parametrize("spec", [{"schedulerName": "volcano"}, {"resourceClaims": [{"name": "gpu"}]}])
def test_a_pod_that_uses_something_unmodelled_stays(spec):
    assert beside(web(**spec)).blocker("a", "Unmodelled").pod == "default/web-0"


def test_a_template_that_names_the_node_holds_it():
    assert beside(web(nodeName="a")).codes("a") == ["PinnedByName"]


def test_a_pdb_that_allows_nothing_holds_the_node_also_for_a_pod_marked_safe():
    decided = beside(web(annotations={f"{AUTOSCALER}/safe-to-evict": "true"}), guard(name="web-guard"))
    assert "default/web-guard" in decided.blocker("a", "PodDisruptionBudget").detail


def test_one_allowed_disruption_is_enough_for_any_number_of_pods():
    assert "a" in beside(deployment("web", ["a"] * 4), pdb("web")).going


def test_two_pdbs_hold_the_node_whatever_they_allow_and_both_are_named():
    detail = beside(web(), pdb("web", name="one"), pdb("web", name="two")).blocker("a", "PodDisruptionBudget").detail
    assert "default/one" in detail
    assert "default/two" in detail


@pytest.mark.parametrize(
    ("budget", "holds"),
    [
        (guard(selector={}), True),
        (guard(selector=None), False),
        (guard(namespace="other"), False),
        (guard(selector={"matchExpressions": [{"key": "app", "operator": "In", "values": ["db", "web"]}]}), True),
        (guard(selector={"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["x"]}]}), True),
        (guard(selector={"matchLabels": {"app": "web", "tier": "x"}}), False),
        (changed(guard(allowed=1), metadata={"generation": 2}), True),
    ],
)
def test_which_pdbs_hold_a_pod(budget, holds):
    assert ("a" not in beside(web(), budget).going) == holds


@pytest.mark.parametrize(
    ("ready", "budget", "goes"),
    [
        (False, guard(healthy=0, unhealthyPodEvictionPolicy="AlwaysAllow"), True),
        (True, guard(unhealthyPodEvictionPolicy="AlwaysAllow"), False),
        (False, guard(healthy=2, desired=2), True),
        (False, guard(healthy=1, desired=2), False),
        (False, guard(healthy=0, desired=0), False),
    ],
)
def test_an_unready_pod_follows_the_unhealthy_policy(ready, budget, goes):
    assert ("a" in beside(web(ready=ready), budget).going) == goes


def test_pdbs_do_not_apply_to_a_pod_that_is_still_pending_on_its_node():
    assert "a" in beside(web(phase="Pending"), guard(name="one"), guard(name="two")).going


def test_a_rollout_holds_back_consolidation_but_not_drift():
    top, *rest = web()
    rolling = changed(top, status={"replicas": 2, "updatedReplicas": 1}), rest
    assert "Deployment default/web" in beside(*rolling).blocker("a", "Rollout").detail
    assert plan(rolling_pool(), drifted("a"), spare(), *rolling).going == {"a": "drift"}


def test_a_workload_whose_newer_pods_fail_keeps_its_last_ready_one():
    top, replicas, healthy, _ = deployment("web", ["a", "spare"])
    failing = deployment("web", ["a", "spare"], ready=False, created=NOW - HOUR)[-1]
    assert "default/web-1" in beside(top, replicas, healthy, failing).blocker("a", "WorkloadDegraded").detail


def test_a_single_replica_that_must_not_go_down_and_cannot_run_twice_stays():
    decided = beside(statefulset("db", ["a"], annotations={"ebbtide.dev/surge": "true"}))
    assert "StatefulSet" in decided.blocker("a", "SurgeImpossible").detail


@pytest.mark.parametrize("resident", [web(annotations=PROTECTED), [*web(), guard()]])
def test_a_hard_limit_lets_drift_start_despite_a_pod_but_never_consolidation(resident):
    assert not plan(rolling_pool(), drifted("a"), spare(), resident).going
    assert plan(rolling_pool(termination_grace_period="1h"), drifted("a"), spare(), resident).going == {"a": "drift"}
    assert not plan(pool(termination_grace_period="1h"), node("a"), spare(), resident).going


def test_every_pod_that_holds_a_node_is_named():
    decided = beside(pod("debug", "a"), web(annotations=PROTECTED), guard())
    assert sorted(decided.codes("a")) == ["DoNotDisrupt", "NoController", "PodDisruptionBudget"]
