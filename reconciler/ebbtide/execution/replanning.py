"""Finds room again for the pods that a running command has yet to move."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ebbtide.execution.tools import Tools
from ebbtide.model.budget import Reason
from ebbtide.model.outcome import Command, Replacement
from ebbtide.model.pod import Pod
from ebbtide.policy.stage import Stage
from ebbtide.scheduling.rehearsal import Move
from ebbtide.scheduling.work import Work


class Replanned(NamedTuple):
    stuck: Sequence[Pod] = ()
    """Pods without room."""
    launches: tuple[Replacement, ...] = ()
    """What would give them some, if anything is allowed and worth it."""


def replan(tools: Tools, command: Command, nodes: Collection[str], *, may_launch: bool) -> Work[Replanned]:
    """If all the pods fit, their claims move to the new places."""
    state = tools.state
    market = yield from tools.planner.market()
    yield from tools.planner.catch_up()
    stage = Stage(state, tools.settings)
    nodes = [name for name in nodes if name in state.nodes]
    layout, row_of = stage.layout, stage.layout.table.row_of
    for claim in state.commitments.open_claims(command.id):
        if not claim.displaced and claim.phantom.node in nodes:
            if claim.target:
                layout.remove(claim.phantom, row_of[claim.target])
            layout.add(claim.phantom, row_of[claim.phantom.node])
    yield from stage.make_room_for_others()
    stage.reopen(replacement.name for replacement in command.replacements)
    moves: list[Move] = [move for move in stage.moves_from(nodes) if move.pod.active]
    placements = yield from stage.any_way(nodes, moves)
    if placements is not None:
        for move in moves:
            yield 20
            held, target = state.occupancy.claims.get(move.pod.uid), placements[move.pod.key]
            pod = state.occupancy.current(move.pod)
            if (
                pod
                and pod.active
                and not (held and held.displaced)
                and target in state.occupancy.projected.table.row_of
            ):
                state.commitments.claim(command.id, pod, target)
        return Replanned()
    workshop = tools.planner.workshop_on(stage, market)
    sources = [state.nodes[name] for name in nodes if name in state.nodes]
    stuck = (yield from workshop.relocate(sources, command.reason, moves=moves, launch=False)).stuck
    if not may_launch or command.reason is Reason.EMPTY:
        return Replanned(stuck)
    # What is launched now must pay for itself against the nodes that would otherwise be given back.
    at_stake = [node for node in sources if any(pod.node == node.name for pod in stuck)]
    solution = yield from workshop.relocate(at_stake, command.reason, moves=moves)
    return Replanned(stuck, solution.replacements if solution.works else ())
