"""Small clusters that the execution tests share, and ways to look at them."""

import json

from ebbtide.events import CommandRolledBack
from ebbtide.model import keys, kinds
from ebbtide_adapters.testing import node, pool, requirement

IMAGE = "example.com/image"


def drift_pool(**options):
    """Only drift acts in it, so a test sees the commands that it set up and no others."""
    return pool(requirements=[requirement(IMAGE, "new")], **{"consolidate_after": "Never", **options})


def outdated(name, *args, **options):
    return node(name, *args, labels={IMAGE: "old"}, **options)


def current(name, *args, **options):
    return node(name, *args, labels={IMAGE: "new"}, **options)


def annotations(manifest):
    return manifest["metadata"].get("annotations") or {}


def taints(world, name):
    return {taint["key"] for taint in world.nodes[name]["spec"].get("taints") or ()}


def phase(world, name):
    return (
        json.loads(annotations(world.nodes[name]).get(keys.COMMAND, "{}")).get("phase") if name in world.nodes else None
    )


def is_unmarked(world, name):
    marked = keys.EXCLUDE_FROM_BALANCERS in world.nodes[name]["metadata"]["labels"]
    return not (marked or phase(world, name) or keys.DISRUPTED in taints(world, name))


def times(world, event, **fields):
    return [entry["t"] for entry in world.timeline.find(event, **fields)]


def rollbacks(world):
    return [event.cause for event in world.events if isinstance(event, CommandRolledBack)]


def pods_of(world, app):
    living = (pod for pod in world.pods.values() if not pod["metadata"].get("deletionTimestamp"))
    return [pod for pod in living if pod["metadata"].get("labels", {}).get("app") == app]


def serving(world, app):
    conditions = (condition for pod in pods_of(world, app) for condition in pod["status"].get("conditions", ()))
    return sum(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def track_serving(world, app):
    """A list that grows by the number of Ready pods at every write to a pod."""
    counts = []
    world.cluster.on_change(kinds.POD, lambda *_: counts.append(serving(world, app)))
    return counts


async def annotate(world, kind, name, key, value):
    await world.cluster.patch(kind, name, {"metadata": {"annotations": {key: value}}})


async def set_taints(world, name, change):
    await world.cluster.patch(
        kinds.NODE, name, {"spec": {"taints": change(world.nodes[name]["spec"].get("taints") or [])}}
    )


async def untaint(world, name, key):
    await set_taints(world, name, lambda present: [taint for taint in present if taint["key"] != key])
