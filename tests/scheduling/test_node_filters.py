import pytest

from ebbtide.model import keys
from ebbtide.model.selectors import Taint
from ebbtide_adapters.testing import anti_affinity, node, node_affinity, pinned, pod, requirement
from tests.scheduling.parts import container, listening, new


def test_a_cordoned_node_takes_only_pods_that_tolerate_the_cordon(refusals):
    nodes = node("a", cordoned=True), node("b")
    assert refusals(nodes, new()) == {"a": "NodeUnschedulable"}
    assert refusals(nodes, new(tolerations=[{"key": keys.UNSCHEDULABLE, "operator": "Exists"}])) == {}


@pytest.mark.parametrize(
    ("tolerations", "refused"),
    [
        ([], ["batch", "ml", "both"]),
        ([{"key": "team", "value": "batch"}], ["ml", "both"]),
        ([{"key": "team"}], ["batch", "ml", "both"]),
        ([{"key": "team", "operator": "Exists"}], ["both"]),
        ([{"key": "team", "operator": "Exists", "effect": "NoExecute"}], ["batch", "both"]),
        ([{"key": "team", "value": "batch"}, {"key": "flaky"}], ["ml"]),
        ([{"operator": "Exists"}], []),
    ],
)
def test_every_hard_taint_must_be_tolerated(refusals, tolerations, refused):
    batch = Taint("team", "NoSchedule", "batch")
    nodes = [
        node("batch", taints=[batch]),
        node("ml", taints=[Taint("team", "NoExecute", "ml")]),
        node("both", taints=[batch, Taint("flaky", "NoSchedule")]),
        node("soft", taints=[Taint("busy", "PreferNoSchedule")]),
    ]
    assert refusals(nodes, new(tolerations=tolerations)) == dict.fromkeys(refused, "TaintToleration")


def size(operator, *values):
    return requirement("size", *values, operator=operator)


def terms(*alternatives):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(alternatives)}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("rules", "fits"),
    [
        ([{"nodeSelector": {"size": "2"}}], {"two"}),
        ([node_affinity(size("In", "2", "huge"))], {"two", "text"}),
        ([node_affinity(size("NotIn", "2"))], {"ten", "text", "bare"}),
        ([node_affinity(size("Exists"))], {"two", "ten", "text"}),
        ([node_affinity(size("DoesNotExist"))], {"bare"}),
        ([node_affinity(size("Gt", "2"))], {"ten"}),
        ([node_affinity(size("Lt", "10"))], {"two"}),
        pytest.param([node_affinity(size("Exists"), size("NotIn", "2"))], {"ten", "text"}, id="parts all hold"),
        pytest.param([node_affinity(size("In", "2")), pinned("bare")], {"two", "bare"}, id="terms are alternatives"),
        pytest.param([{"nodeSelector": {"size": "2"}}, node_affinity(size("Gt", "2"))], set(), id="both apply"),
        pytest.param([terms({})], set(), id="an empty term"),
        pytest.param(
            [terms({"matchFields": [requirement("metadata.name", "two", operator="NotIn")]})],
            {"ten", "text", "bare"},
            id="any name but one",
        ),
    ],
)
def test_selector_and_affinity_choose_nodes(refusals, rules, fits):
    sizes = {"two": "2", "ten": "10", "text": "huge"}
    nodes = [node("bare"), *(node(name, labels={"size": value}) for name, value in sizes.items())]
    assert refusals(nodes, new(*rules)) == dict.fromkeys({"bare", *sizes} - fits, "NodeAffinity")


@pytest.mark.parametrize(
    ("held", "wanted", "clash"),
    [
        (listening(), listening(protocol="TCP"), True),
        (listening(), listening(443), False),
        (listening(), listening(protocol="UDP"), False),
        (listening(hostIP="10.0.0.1"), listening(hostIP="10.0.0.1"), True),
        (listening(hostIP="10.0.0.1"), listening(hostIP="10.0.0.2"), False),
        (listening(hostIP="10.0.0.1"), listening(), True),
        (listening(), listening(hostIP="10.0.0.1"), True),
        (listening(hostPort=0), listening(hostPort=0), False),
        (listening(hostPort=0) | {"hostNetwork": True}, listening(), True),
    ],
)
def test_a_host_port_is_taken_for_one_protocol_and_address(refusals, held, wanted, clash):
    assert refusals(node("a"), node("b"), pod("x", "a", held), new(wanted)) == ({"a": "NodePorts"} if clash else {})


def test_a_sidecar_holds_its_host_port_and_an_init_container_does_not(refusals):
    ports = [{"containerPort": 80, "hostPort": 80}]
    residents = [
        pod("x", "a", initContainers=[container("proxy", sidecar=True, ports=ports)]),
        pod("y", "b", initContainers=[container("setup", ports=ports)]),
    ]
    assert refusals(node("a"), node("b"), residents, new(listening())) == {"a": "NodePorts"}


def test_the_filter_named_is_the_first_in_the_schedulers_order(refusals):
    taints, wrong = [Taint("flaky", "NoSchedule")], {"zone": "zone-b", "cpu": 1}
    nodes = [node("a", cordoned=True, taints=taints, **wrong), node("b", taints=taints, **wrong), node("c", **wrong)]
    nodes += node("d", cpu=1), node("e", cpu=1), node("f")
    residents = [pod(name, name, *([listening()] if name < "e" else []), labels={"app": "x"}) for name in "abcdef"]
    picky = new(listening(), anti_affinity("x"), cpu="2", nodeSelector={keys.ZONE: "zone-a"})
    assert list(refusals(nodes, residents, picky).values()) == [
        "NodeUnschedulable",
        "TaintToleration",
        "NodeAffinity",
        "NodePorts",
        "NodeResourcesFit",
        "InterPodAffinity",
    ]
