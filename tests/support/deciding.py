"""Short ways to ask what Ebbtide decides: of a snapshot with `plan`, and of a `world` afterwards."""

import copy

from ebbtide import Settings
from ebbtide.model import keys, kinds
from ebbtide.model.units import format_time
from ebbtide.survey import Survey
from ebbtide_adapters.fake import VirtualClock, run_virtual
from ebbtide_adapters.testing import NOW, catalog, flatten, node, pool, requirement

MINUTE, HOUR = 60, 3600
CURRENT = {"example.com/generation": "2"}
"""The label that nodes of a `rolling_pool` have unless they are drifted."""
PROTECTED = {"karpenter.sh/do-not-disrupt": "true"}


class Decisions:
    def __init__(self, plan):
        self.commands, self.searches, self.warnings = plan.commands, plan.searches, plan.warnings
        self.verdicts = {verdict.node: verdict for verdict in plan.nodes}
        self.going = {name: command.method for command in plan.commands for name in command.nodes}
        self.launches = [replacement for command in plan.commands for replacement in command.replacements]
        self.types = sorted(replacement.offering.instance_type for replacement in self.launches)

    def codes(self, name):
        return [blocker.code for blocker in self.verdicts[name].blockers]

    def blocker(self, name, code):
        assert code in self.codes(name), self.verdicts[name]
        return self.verdicts[name].blockers[self.codes(name).index(code)]


def plan(*objects, offerings=None, now=NOW, explain=(), **settings):
    async def decide():
        survey = Survey(
            flatten(*objects), catalog() if offerings is None else offerings, Settings(**settings), VirtualClock(now)
        )
        return await survey.plan(explain)

    return Decisions(run_virtual(decide))


def rolling_pool(name="default", *, requirements=(), **options):
    """A pool in which every node without the label CURRENT is drifted."""
    return pool(name, requirements=[*(requirement(*label) for label in CURRENT.items()), *requirements], **options)


def drifted(name, instance_type="medium", *, since=None, **options):
    notes = {keys.DRIFTED_SINCE: format_time(NOW - since)} if since else {}
    return node(name, instance_type, annotations=notes | options.pop("annotations", {}), **options)


def current(name, instance_type="medium", **options):
    return node(name, instance_type, labels=CURRENT, **options)


def spare(name="spare", instance_type="xlarge", **options):
    """Room that belongs to no pool, and so never goes itself."""
    return node(name, instance_type, pool=None, **options)


def changed(manifest, **parts):
    """A copy with these fields of `metadata`, `spec` or `status` replaced."""
    result = copy.deepcopy(manifest)
    for part, fields in parts.items():
        result[part] = result.get(part, {}) | fields
    return result


async def annotate(world, name, annotations):
    await world.cluster.patch(kinds.NODE, name, {"metadata": {"annotations": annotations}})


def tainted_at(world):
    """When each node was first tainted, in that order."""
    times = {}
    for event in world.timeline.find("taint"):
        times.setdefault(event["node"], event["t"])
    return times


def first(world, event, **fields):
    return world.timeline.find(event, **fields)[0]["t"]


def methods_used(world):
    return {name: span.command.method for span in world.commands.values() for name in span.command.nodes}


def most_leaving(world):
    leaving, most = set(), 0
    for event in world.timeline.events:
        if event["event"] == "taint":
            leaving.add(event["node"])
        elif event["event"] in ("untaint", "terminate"):
            leaving.discard(event["node"])
        most = max(most, len(leaving))
    return most


def held_by(world, name):
    """The code of the node's main blocker, as the running Reconciler last saw it."""
    return world.reconciler.statistics().held[name][0].code
