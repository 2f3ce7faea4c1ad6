import pytest

from ebbtide_adapters.testing import node, pod
from tests.agreement.sizes import RUNTIME_CLASS, add_overhead
from tests.scheduling.parts import container, new, terminating

FULL = "NodeResourcesFit"


def around(millicores):
    """A node with exactly this much CPU, and one with a thousandth less."""
    return [node("exact", cpu=f"{millicores}m", memory="8Gi"), node("short", cpu=f"{millicores - 1}m", memory="8Gi")]


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        pytest.param({"containers": [container("a", "1"), container("b", "500m")]}, 1500, id="containers add up"),
        pytest.param({"initContainers": [container("i", "3"), container("j", "2")]}, 3000, id="the largest init"),
        pytest.param({"initContainers": [container("s", "2", sidecar=True)]}, 3000, id="a sidecar adds"),
        pytest.param(
            {"initContainers": [container("s", "1", sidecar=True), container("i", "3")]},
            4000,
            id="an init container runs beside earlier sidecars",
        ),
        pytest.param(
            {"initContainers": [container("i", "3"), container("s", "1", sidecar=True)]},
            3000,
            id="and not beside later ones",
        ),
        pytest.param({"containers": [container("a", resources={"limits": {"cpu": "2"}})]}, 2000, id="a limit alone"),
        pytest.param({"resources": {"requests": {"cpu": "3"}}}, 3000, id="a pod-level request replaces the total"),
        pytest.param({"resources": {"requests": {"memory": "1Gi"}}}, 1000, id="only for what it names"),
        pytest.param({"resources": {"limits": {"cpu": "3"}}}, 1000, id="a pod-level limit leaves the total"),
        pytest.param(
            {"resources": {"limits": {"cpu": "3"}}, "containers": [container("a", resources={})]},
            3000,
            id="unless no container has a request",
        ),
    ],
)
def test_a_pod_needs_exactly_its_total_request(refusals, spec, millicores):
    sized = new(cpu="1")
    sized["spec"] |= spec
    assert refusals(around(millicores), sized) == {"short": FULL}


def test_a_request_of_zero_is_not_raised_to_the_pod_level_limit(refusals):
    limited = new(cpu="0")
    limited["spec"]["resources"] = {"limits": {"cpu": "3"}}
    assert refusals(node("a", cpu=1), limited) == {}


def test_overhead_comes_on_top_of_a_pod_level_request(refusals):
    sandboxed = new()
    sandboxed["spec"]["resources"] = {"requests": {"cpu": "2"}}
    add_overhead(sandboxed)
    assert refusals(RUNTIME_CLASS, around(2500), sandboxed) == {"short": FULL}


def resizing(name, *, wanted, running, allocated, reason="Deferred"):
    built = pod(name, name, cpu=wanted)
    status = {"name": "app", "resources": {"requests": {"cpu": running}}, "allocatedResources": {"cpu": allocated}}
    built["status"]["containerStatuses"] = [status]
    built["status"]["conditions"].append({"type": "PodResizePending", "status": "True", "reason": reason})
    return built


@pytest.mark.parametrize(
    "amounts",
    [
        {"wanted": "3", "running": "1", "allocated": "1"},
        {"wanted": "1", "running": "3", "allocated": "1"},
        {"wanted": "1", "running": "2", "allocated": "3"},
        {"wanted": "9", "running": "3", "allocated": "2", "reason": "Infeasible"},
    ],
)
def test_a_pod_being_resized_holds_the_most_that_it_has_or_can_get(refusals, amounts):
    residents = [resizing(name, **amounts) for name in ("exact", "short")]
    assert refusals(around(4000), residents, new(cpu="1")) == {"short": FULL}


def test_pod_level_limits_fix_the_request_at_what_the_spec_asks_for(refusals):
    residents = [resizing(name, wanted="1", running="3", allocated="3") for name in ("exact", "short")]
    for resident in residents:
        resident["spec"]["resources"] = {"limits": {"memory": "1Gi"}}
    assert refusals(around(2000), residents, new(cpu="1")) == {"short": FULL}


@pytest.mark.parametrize("resource", ["example.com/gpu", "ephemeral-storage"])
def test_a_resource_that_a_node_does_not_list_counts_as_none(refusals, resource):
    nodes = [node("none"), node("spent", resources={resource: 1}), node("spare", resources={resource: 2})]
    residents = [pod(name, name, resources={resource: 1}) for name in ("spent", "spare")]
    assert refusals(nodes, residents, new(resources={resource: 1})) == {"none": FULL, "spent": FULL}


def test_a_resource_that_the_pod_does_not_request_may_be_overdrawn(refusals):
    assert refusals(node("a", cpu=1), pod("greedy", "a", cpu="2"), new(cpu="0")) == {}


def test_a_node_takes_no_more_pods_than_it_allows(refusals):
    assert refusals(node("a", pods=1), node("b", pods=2), pod("x", "a"), pod("y", "b"), new()) == {"a": FULL}


def test_a_terminating_pod_takes_room_and_a_finished_one_does_not(refusals):
    residents = terminating(pod("x", "a", cpu="4")), pod("y", "b", cpu="4", phase="Succeeded")
    assert refusals(node("a"), node("b"), residents, new()) == {"a": FULL}
