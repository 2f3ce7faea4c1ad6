"""What drift, expiration, repair and a host's methods share: nodes that must go whether or not it saves."""

from collections.abc import Mapping, Sequence

from ebbtide.methods.method import MOST_NODES, Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import is_doomed, is_empty
from ebbtide.scheduling.work import Work

import os
_WAVES_AHEAD = float(os.environ.get("AHEAD", 2))


def replace_nodes(
    round: Round, due: Mapping[str, tuple[float, str]], reason: Reason, rank: Rank, *, rank_if_empty: Rank | None = None
) -> Work[None]:
    """`due` says since when each node has had to go, and why. Empty ones go first, then those longest due.

    Nodes are taken several at a time, because their pods together fill machines better than each node's alone.
    """
    state = round.state
    if not due or not (room := round.room(reason)):
        return
    found = yield from round.candidates(filter(None, map(state.nodes.get, due)), reason)
    if not found:
        return
    workshop = yield from round.workshop()
    empty = {node.name for node in found if is_empty(state.occupancy.pods_on(node.name))}
    nodes = sorted(
        (node for node in found if node.name in workshop.stage.layout.table.row_of),
        key=lambda node: (
            node.name == round.settings.own_node,
            node.name not in empty,
            node.ready,
            due[node.name][0],
            node.zone,
            node.name,
        ),
    )
    most = 1 if rank is Rank.URGENT else MOST_NODES
    while nodes:
        pool, alone = round.pool_name(nodes[0]), nodes[0].name in empty
        peers = (node for node in nodes if round.pool_name(node) == pool and node.name != round.settings.own_node)
        batch = round.batch(peers, room, 1 if alone else most) or round.batch(nodes[:1], room)
        if not batch:
            nodes = [node for node in nodes if round.pool_name(node) != pool]
            continue
        round.last_batch = len(batch)
        following = [] if alone or rank is Rank.URGENT else _following(round, batch, nodes, reason)
        solution = yield from workshop.relocate(batch, reason, avoiding=due, following=following)
        if solution.works or is_doomed(state, batch[0], reason):
            detail = due[batch[0].name][1]
            proposal = round.offer(reason, (rank_if_empty or rank) if alone else rank, batch, solution, detail=detail)
            yield from round.settle(workshop, proposal, room)
        elif len(batch) > 1:  # limits, stock or one stubborn pod: smaller batches find out which
            most = len(batch) // 2
            continue
        else:
            round.wake(state.setbacks.next_end())
        nodes = [node for node in nodes if all(node is not done for done in batch)]


def _following(round: Round, batch: Sequence[Node], nodes: Sequence[Node], reason: Reason) -> list[Node]:
    """The nodes that will go right after the batch. Under a rate or a window that may be days away."""
    pool = round.state.fleet.pool_of(batch[0])
    if pool is None or any(budget.covers(reason) and (budget.per or budget.window) for budget in pool.budgets):
        return []
    later = [node for node in nodes if round.pool_name(node) == pool.name and all(node is not n for n in batch)]
    return later[: min(int(_WAVES_AHEAD * len(batch)), MOST_NODES)]
