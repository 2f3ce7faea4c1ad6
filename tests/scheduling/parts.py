"""What the tests of the filters need beyond the public builders."""

from ebbtide.model import kinds
from ebbtide.model.kinds import kind_of
from ebbtide.state.cluster import ClusterState
from ebbtide_adapters.testing import NOW, flatten, manifest, pod
from tests.agreement.storage import DELETED

DRIVER = "disk.example.com"


def new(*rules, **options):
    """The pod that `refusals` asks about."""
    return pod("new", None, *rules, **options)


def terminating(built):
    built["metadata"]["deletionTimestamp"] = DELETED
    return built


def container(name, cpu="0", *, sidecar=False, **fields):
    built = {"name": name, "image": "app.invalid/app", "resources": {"requests": {"cpu": cpu}}, **fields}
    return built | ({"restartPolicy": "Always"} if sidecar else {})


def listening(port=80, **fields):
    return {"containers": [container("proxy", ports=[{"containerPort": port, "hostPort": port, **fields}])]}


def attach_limit(node, count, driver=DRIVER):
    drivers = [{"name": driver, "nodeID": node, "allocatable": {"count": count}}]
    return manifest(kinds.CSI_NODE, node, spec={"drivers": drivers})


def state_of(*objects):
    state = ClusterState(lambda: NOW, offline=True)
    for built in flatten(objects):
        if kind := kind_of(built):
            state.apply(kind, built)
    assert not state.problems
    return state
