"""Random watch events, and a view of the state that does not depend on how it came about."""

from ebbtide.model.kinds import key_of, kind_of
from ebbtide.scheduling.fit import Fit
from ebbtide_adapters.testing import daemonset, deployment, flatten, pdb, pool
from tests.agreement.clusters import random_cluster
from tests.agreement.placement import APPS


def some_objects(chance):
    """Names recur from one call to the next, with other contents, so one set can be an older version of another."""
    objects = random_cluster(chance.getrandbits(32), nodes=chance.randint(5, 11), residents=24, pending=25).objects
    for built in objects:
        if built["kind"] == "Node":
            built["metadata"]["labels"]["ebbtide.dev/nodepool"] = chance.choice(("default", "spare"))
    nodes = [f"n{index}" for index in range(chance.randint(1, 5))]
    more = [
        pool(),
        pool("spare", weight=chance.randint(1, 9)),
        daemonset("agent", nodes, cpu=chance.choice(("100m", "200m"))),
        deployment("web", chance.choices(nodes, k=4), ready=chance.random() < 0.5),
        *(pdb(chance.choice(APPS), name=name) for name in "xy"),
    ]
    return [built for built in [*objects, *flatten(chance.sample(more, 5))] if kind_of(built)]


def events_towards(chance, final, *earlier):
    """Each object goes through older versions, repeats and deletions. Different objects interleave freely."""
    versions = {}
    for built in flatten(earlier):
        versions.setdefault(_identity(built), []).extend([built, None][: chance.randint(1, 2)])
    for built in final:
        versions.setdefault(_identity(built), []).extend([built] * chance.randint(1, 2))
    for identity in sorted(versions.keys() - set(map(_identity, final)), key=str):
        versions[identity].append(None)
    turns = [identity for identity, pending in versions.items() for _ in pending]
    chance.shuffle(turns)
    return [(*identity, versions[identity].pop(0)) for identity in turns]


def play(state, events):
    for kind, key, built in events:
        if built is None:
            state.delete(kind, key)
        else:
            state.apply(kind, built)


def layout_view(layout, probes):
    """By node name: what the layout holds, and what the filters make of it for each of the pods `probes`."""
    rows = sorted(layout.table.row_of.items())
    vacant = ~layout.table.present
    view = {"vacant rows are blank": not any(amounts[vacant].any() for amounts in layout.free.values())}
    for name, row in rows:
        view[name] = {
            "node": layout.table.node(row),
            "pods": sorted(pod.key for pod in layout.pods[row]),
            "free": {resource: amounts[row] for resource, amounts in layout.free.items() if amounts[row]},
            "allocatable": {resource: amounts[row] for resource, amounts in layout.allocatable.items() if amounts[row]},
            "scored": (layout.scored_cpu[row], layout.scored_memory[row]),
            "volumes": layout.volumes[row],
            "leaving": layout.leaving[row],
        }
    for pod in probes:
        fit = Fit(layout, pod)
        found = sorted(layout.table.node(row).name for row in fit.rows())
        view[pod.key] = found, {name: rejection.filter for name, row in rows if (rejection := fit.rejection(row))}
    return view


def state_view(state):
    occupancy, fleet, workloads = state.occupancy, state.fleet, state.workloads
    owners = {pod.owner for pod in occupancy.pods.values() if pod.owner}
    return {
        **layout_view(occupancy.actual, occupancy.pending.values()),
        "pods": {key: (pod.uid, pod.node, pod.shape.requests) for key, pod in occupancy.pods.items()},
        "on nodes": {name: {pod.key for pod in occupancy.pods_on(name)} for name in state.nodes},
        "owned": {owner: ({p.key for p in occupancy.pods_of(owner)}, occupancy.has_unready(owner)) for owner in owners},
        "pools": fleet.pools,
        "members": {name: ({node.name for node in fleet.members(name)}, +fleet.usage(name)) for name in fleet.pools},
        "controllers": workloads.controllers,
        "budgets": {key: {pdb.key for pdb in workloads.pdbs_of(pod.shape)} for key, pod in occupancy.pods.items()},
        "daemons": {daemon.owner: daemon.shape.requests for daemon in workloads.daemons()},
        "problems": state.problems,
    }


def _identity(built):
    kind = kind_of(built)
    return kind, key_of(kind, built)
