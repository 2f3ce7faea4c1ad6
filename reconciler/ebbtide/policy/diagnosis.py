"""Why a node stays, in full."""

from collections import Counter
from collections.abc import Collection, Iterator
from random import Random

from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.offering import RESERVED, SPOT
from ebbtide.model.outcome import Blocker, NodeVerdict, PodVerdict
from ebbtide.model.pod import Pod
from ebbtide.model.pool import NodePool
from ebbtide.policy.allowance import allowance, overdrawn_quotas
from ebbtide.policy.blockers import blockers, is_empty
from ebbtide.policy.planner import Planner
from ebbtide.policy.workshop import Workshop
from ebbtide.scheduling.fit import Fit
from ebbtide.scheduling.rehearsal import rehearse
from ebbtide.scheduling.work import Work
from ebbtide.state.cluster import ClusterState
from ebbtide.state.conditions import drain_sign
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Mask

_NOT_OURS = ("NoPool", "ControlPlane", "Fargate")
_SAMPLE = 50
"""Nodes on which a pod is tried, to say why it fits none, unless its node was asked about by name."""


def reason_for(state: ClusterState, node: Node) -> Reason:
    """Under which reason the node would leave."""
    if node.name in state.conditions.drifted():
        return Reason.DRIFTED
    if state.conditions.expiries().get(node.name, float("inf")) <= state.now():
        return Reason.EXPIRED
    return Reason.EMPTY if is_empty(state.occupancy.pods_on(node.name)) else Reason.UNDERUTILIZED


def diagnose(planner: Planner, *, simulations: int, thorough: Collection[str] = ()) -> Work[list[NodeVerdict]]:
    """Every node's verdict. The dearest of those that no rule holds get a simulation, as do those named."""
    state, verdicts, workshop = planner.state, [], None
    yield from planner.catch_up()
    budgets: dict[tuple[str, Reason], list[Blocker]] = {}
    for node in sorted(state.nodes.values(), key=lambda node: (-(state.fleet.price(node) or 0), node.name)):
        yield 30 + 8 * len(state.occupancy.pods_on(node.name))
        if node.name not in state.nodes:
            continue
        pool, reason = state.fleet.pool_of(node), reason_for(state, node)
        drift = state.conditions.drifted().get(node.name)
        found = list(blockers(state, planner.settings, node, reason))
        verdict = "unmanaged" if found and found[0].code in _NOT_OURS else "leaving" if drain_sign(node) else "held"
        departure = state.commitments.departures.get(node.name)
        command = state.commitments.running[departure.command].command if departure else None
        if command:
            verdict, found = "leaving", []
        elif pool and verdict == "held":
            if (pool.name, reason) not in budgets or not node.ready:
                allowed = allowance(state, planner.settings, pool, reason, [node.name])
                budgets[pool.name, reason] = [] if allowed.remaining else [allowed.blocker(pool, reason)]
            examined = node.name in thorough or (simulations > 0 and not found)
            if examined:
                simulations -= 1
                workshop = workshop or (yield from planner.workshop())
                found += yield from _placement_blockers(workshop, node, pool, reason, node.name in thorough)
            found += budgets[pool.name, reason]
            found = found or [_unexplained(examined)]
        names = state.fleet.pool_names(node)
        price, detail = state.fleet.price(node), drift.detail if drift else ""
        verdicts.append(NodeVerdict(node.name, verdict, next(iter(names), ""), price, tuple(found), detail, command))
    return verdicts


def _unexplained(examined: bool) -> Blocker:
    if examined:
        return Blocker("Queued", "it could go, and waits for its turn", passing=True)
    return Blocker("NotExamined", "no rule holds it, and its pods were not tried elsewhere", "ask with ebbtide explain")


def _placement_blockers(
    workshop: Workshop, node: Node, pool: NodePool, reason: Reason, thorough: bool
) -> Work[list[Blocker]]:
    stage, state = workshop.stage, workshop.stage.state
    if not stage.is_there(node.name):
        return []
    if reason is Reason.EMPTY:
        return [Blocker("ProviderQuota", quota.detail) for quota in overdrawn_quotas(state, [node], ())]
    solution = yield from (
        workshop.consolidate([node]) if reason is Reason.UNDERUTILIZED else workshop.relocate([node], reason)
    )
    if solution.works:
        return []
    found = []
    with stage.layout.trial():
        stage.prepare([node.name], ())
        rows = stage.open_rows()
        outcome = yield from rehearse(stage.layout, stage.moves_from([node.name]), rows, Random(0))
        for move, _ in outcome.homeless[: None if thorough else 1]:
            with stage.layout.trial():
                if move.source is not None and not move.overlaps:
                    stage.layout.remove(move.pod, move.source)
                found.append((yield from _no_room(stage.layout, move.pod, rows, thorough)))
    if solution.objection:
        return [*found, solution.objection]
    if not found:
        pod = solution.stuck[0].key
        found.append(
            Blocker("NoRoom", f"pod {pod} fits only if the scheduler happens to place the others well", pod=pod)
        )
    return [*found, *_launch_blockers(workshop, node, pool, reason, solution.stuck[0])]


def _no_room(layout: Layout, pod: Pod, open_rows: Mask, thorough: bool) -> Work[Blocker]:
    fit, counts, examples = Fit(layout, pod), Counter[str](), dict[str, str]()
    rows = [row for name, row in sorted(layout.table.row_of.items()) if name != pod.node]
    sample = rows if thorough else rows[:: 1 + len(rows) // _SAMPLE]
    for row in sample:
        yield 10
        rejection, name = fit.rejection(row), layout.table.node(row).name
        if rejection is None and open_rows[row]:
            continue
        cause, detail = (
            (rejection.filter, rejection.detail) if rejection else ("Outdated", "it is itself to go, or not Ready")
        )
        counts[cause] += 1
        examples.setdefault(cause, f"on {name}, {detail}")
    causes = "; ".join(f"{cause} on {count} ({examples[cause]})" for cause, count in counts.most_common())
    tried = f"of {len(sample)} tried, {causes}" if causes else "there is none"
    remedy = "free room for it elsewhere, or relax the rule"
    return Blocker("NoRoom", f"pod {pod.key} fits no other node: {tried}", remedy, pod.key)


def _launch_blockers(workshop: Workshop, node: Node, pool: NodePool, reason: Reason, pod: Pod) -> Iterator[Blocker]:
    state, settings = workshop.stage.state, workshop.stage.settings
    if error := state.fleet.launch_error(pool):
        yield Blocker("CannotLaunch", f"pool {pool.name} cannot launch: {error}", "correct the pool or the catalog")
    elif reason is Reason.UNDERUTILIZED and node.capacity_type == RESERVED:
        yield Blocker("Prepaid", "it is reserved capacity, so launching another in its place saves nothing")
    elif reason is Reason.UNDERUTILIZED and node.capacity_type == SPOT and not settings.spot_to_spot:
        yield Blocker("SpotToSpot", "it is a spot node, which no other spot node may replace", "set --spot-to-spot")
    else:
        causes = ["its requirements"] + ["its limits"] * bool(pool.limits)
        causes += ["offerings that failed lately"] * any(state.setbacks.resting_of("offering"))
        detail = f"pool {pool.name} can launch nothing that would take pod {pod.key}, given {' and '.join(causes)}"
        yield Blocker("CannotLaunch", detail, "widen the pool, or relax the pod's rules", pod.key)


def judge_pod(state: ClusterState, pod: Pod) -> PodVerdict:
    """Alone, against the nodes as they are."""
    layout = state.occupancy.actual
    with layout.trial():
        if pod.node in layout.table.row_of and not pod.terminal:
            layout.remove(pod, layout.table.row_of[pod.node])
        fit = Fit(layout, pod)
        fits = sorted(layout.table.node(row).name for row in fit.rows().tolist())
        rejections = ((name, fit.rejection(row)) for name, row in sorted(layout.table.row_of.items()))
        return PodVerdict(pod.key, tuple(fits), {name: rejection for name, rejection in rejections if rejection})
