"""Seeded random clusters that an API server accepts, and in which every filter both passes and refuses often."""

from random import Random
from typing import NamedTuple

from ebbtide.model import keys, kinds
from ebbtide.model.kinds import key_of
from ebbtide_adapters.testing import manifest, pod
from tests.agreement import placement, sizes
from tests.agreement.placement import APPS, NAMESPACES, TAINTS, ZONES
from tests.agreement.storage import DELETED, LEGACY_ZONE, Storage


class Cluster(NamedTuple):
    objects: list
    features: dict
    """For each Pending pod, the names of the features that it uses."""


def random_cluster(seed, *, nodes=10, residents=30, pending=80):
    chance = Random(seed)
    names = [f"n{index}" for index in range(nodes)]
    machines = [_node(chance, name) for name in names]
    storage, pods, used = Storage(chance, names), [], {}
    features = _features(chance, names, storage)
    for index in range(residents):
        chosen = [name for name, share in _RESIDENT_SHARES.items() if chance.random() < share]
        pods.append(_resident(chance, _pod(chance, f"r{index}", chance.choice(names), features, chosen)))
    rota = [*features, "spread", "spread", "pod affinity", "unbound claims", "host ports"]
    for index in range(pending):
        chosen = list(dict.fromkeys([rota[index % len(rota)], *chance.sample(rota, chance.choice((0, 0, 1, 2)))]))
        if "named nodes" in chosen and "spread" not in chosen and chance.random() < 0.4:
            chosen.append("spread")
        pods.append(_pod(chance, f"p{index}", None, features, chosen))
        used[key_of(kinds.POD, pods[-1])] = chosen
    spaces = [manifest(kinds.NAMESPACE, name, labels={"team": chance.choice("xy")}) for name in NAMESPACES]
    return Cluster([*spaces, sizes.RUNTIME_CLASS, *machines, *pods, *storage.objects], used)


_RESIDENT_SHARES = {
    "requests": 0.5,
    "init containers": 0.2,
    "extended resources": 0.15,
    "pod-level requests": 0.1,
    "overhead": 0.1,
    "host ports": 0.35,
    "pod affinity": 0.1,
    "pod anti-affinity": 0.06,
    "attachments": 0.3,
    "ReadWriteOncePod": 0.08,
    "inline disks": 0.3,
    "unbound claims": 0.05,
    "ephemeral volumes": 0.05,
}


def _features(chance, names, storage):
    """Each adds to a pod's manifest. They apply in this order, as later ones look at what is already there."""
    return {
        "requests": lambda pod: sizes.add_requests(chance, pod),
        "init containers": lambda pod: sizes.add_init_containers(chance, pod),
        "extended resources": lambda pod: sizes.add_extended_resources(chance, pod),
        "pod-level requests": lambda pod: sizes.add_pod_level_requests(chance, pod),
        "overhead": sizes.add_overhead,
        "host ports": lambda pod: placement.add_host_ports(chance, pod),
        "tolerations": lambda pod: placement.add_tolerations(chance, pod),
        "node affinity": lambda pod: placement.add_node_affinity(chance, pod),
        "named nodes": lambda pod: placement.add_named_nodes(chance, pod, names),
        "pod affinity": lambda pod: placement.add_pod_terms(chance, pod, "podAffinity"),
        "pod anti-affinity": lambda pod: placement.add_pod_terms(chance, pod, "podAntiAffinity"),
        "spread": lambda pod: placement.add_spread(chance, pod),
        "bound claims": storage.add_bound_claim,
        "volume zones": storage.add_zonal_claim,
        "unbound claims": storage.add_unbound_claims,
        "storage capacity": storage.add_tracked_claim,
        "ephemeral volumes": storage.add_ephemeral_volume,
        "ReadWriteOncePod": storage.add_exclusive_claim,
        "inline disks": storage.add_inline_disk,
        "attachments": storage.add_shared_claims,
    }


def _node(chance, name):
    zone = chance.choice(ZONES)
    optional = {
        keys.ZONE: (0.85, zone),
        LEGACY_ZONE: (0.25, chance.choice((zone, zone, ZONES[0]))),
        keys.REGION: (0.6, chance.choice(("east", "west"))),
        "rack": (0.8, chance.choice("abcd")),
        "generation": (0.8, chance.choice(("1", "2", "3", "05", "new"))),
    }
    labels = {key: value for key, (share, value) in optional.items() if chance.random() < share}
    labels[keys.HOSTNAME] = chance.choice((name, name, f"host-{name}"))
    room = sizes.allocatable(chance)
    spec = {"taints": [taint for taint in TAINTS if chance.random() < 0.08], "unschedulable": chance.random() < 0.07}
    return manifest(kinds.NODE, name, labels=labels, spec=spec, status={"capacity": room, "allocatable": room})


def _pod(chance, name, node, features, chosen):
    labels = {"app": chance.choice(APPS)} | ({"revision": chance.choice("12")} if chance.random() < 0.7 else {})
    built = pod(name, node, namespace=chance.choices(NAMESPACES, (5, 1, 1))[0], labels=labels)
    del built["status"]
    if not node and "tolerations" not in chosen and chance.random() < 0.5:  # so that later filters see more nodes
        built["spec"]["tolerations"] = [{"operator": "Exists"}]
    for feature, add in features.items():
        if feature in chosen:
            add(built)
    return built


def _resident(chance, built):
    fate = chance.random()
    if fate < 0.15:
        built["metadata"]["deletionTimestamp"] = DELETED
    elif fate < 0.25:
        built["status"] = {"phase": chance.choice(("Succeeded", "Failed"))}
    elif fate < 0.5:
        built["status"] = sizes.resizing_status(chance, built)
    return built
