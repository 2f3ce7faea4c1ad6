"""`ebbtide run` with the real scheduler and controllers."""

import signal

import pytest

from ebbtide.model.kinds import NODE, POD
from ebbtide_adapters.testing import daemonset, deployment, node, pdb, pool
from tests.support.history import History
from tests.support.manifests import is_detached, is_in_service, outdated, serving

pytestmark = pytest.mark.real

SURGE = {"ebbtide.dev/surge": "true"}


def test_empty_drifted_and_underused_nodes_go_once_kubectl_lifts_the_pause(plane, load, run):
    shop = {"team": "shop"}
    load(
        outdated("old"),
        deployment("api", ["old"], grace=1, nodeSelector={"ebbtide.dev/nodepool": "default"}),
        pool("shop", labels=shop),
        [node(name, pool="shop", labels=shop) for name in ("idle", "a", "b")],
        deployment("web", ["a", "b"], cpu="1500m", grace=1, nodeSelector=shop),
        pdb("web"),
        daemonset("logs", ["old", "idle", "a", "b"], grace=1),
    )
    control = ("--namespace=kube-system", "configmap", "ebbtide-control")
    plane.kubectl("create", *control, "--from-literal=paused=true")
    daemon = run()
    daemon.wait_until(lambda: '"Paused"' in daemon.get("/metrics").text)
    assert [is_in_service(found) for found in plane.list(NODE)] == [True] * 4

    pods = History(plane, POD)
    plane.kubectl("patch", *control, '--patch={"data": {"paused": "false"}}')
    daemon.wait_until(lambda: "old" not in plane.names(NODE) and len(plane.names(NODE)) == 2)
    (kept,), (launched,) = plane.names(NODE) & {"a", "b"}, plane.names(NODE) - {"a", "b"}
    daemon.wait_until(lambda: serving(plane.list(POD), "web") == [kept] * 2)
    daemon.wait_until(lambda: serving(plane.list(POD), "api") == [launched])
    assert all(serving(state, "web") for state in pods.states())
    assert all(map(is_in_service, plane.list(NODE)))


def test_single_replicas_are_ready_at_every_moment_of_their_move(plane, load, run):
    apps = ("plain", "guarded")
    workloads = [deployment(app, ["old"], grace=1, annotations=SURGE) for app in apps]
    load(outdated("old"), workloads, pdb("guarded", min_available=1))
    pods = History(plane, POD)
    run(pod_start="2s").wait_until(lambda: "old" not in plane.names(NODE))
    states = pods.states()
    for app in apps:
        assert all(serving(state, app) for state in states)
        assert serving(states[-1], app) == list(plane.names(NODE))
    assert len(states[-1]) == len(apps)


def test_a_single_replica_is_put_back_when_its_successor_is_never_ready_even_across_a_crash(plane, load, run):
    load(outdated("old"), deployment("solo", ["old"], grace=1, annotations=SURGE))
    pods, before = History(plane, POD), plane.get(POD, "solo-0")["metadata"]
    first = run(pod_start="1h")
    first.wait_until(lambda: len(plane.list(POD)) == 2)
    first.stop(signal.SIGKILL)
    assert is_detached(plane.get(POD, "solo-0"))

    second = run("--surge-timeout=1s", pod_start="1h")
    second.wait_until(lambda: is_in_service(plane.get(NODE, "old")) and plane.names(POD) == {"solo-0"})
    after = plane.get(POD, "solo-0")["metadata"]
    assert (after["labels"], after["annotations"]) == (before["labels"], before["annotations"])
    assert [owner["name"] for owner in after["ownerReferences"]] == ["solo-r1"]
    assert all(serving(state, "solo") == ["old"] for state in pods.states())
