"""What drift, expiration, repair and a host's methods share: nodes that must go whether or not it saves."""

from collections.abc import Callable, Mapping

from ebbtide.methods.method import Round
from ebbtide.methods.room import MOST_NODES
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import is_doomed, is_empty
from ebbtide.scheduling.work import Work

Due = Mapping[str, tuple[float, str]]
"""For each node, since when it has had to go, and why."""


def replace_nodes(
    round: Round,
    due: Due,
    reason: Reason,
    rank: Rank,
    rank_if_empty: Rank | None = None,
    *,
    has_turn: Callable[[Node], bool] = lambda _: True,
) -> Work[None]:
    """Occupied nodes go several at a time, because their pods together fill machines better than each node's alone.

    `has_turn` is a limit for each pool, beside the budgets, on nodes that go alone.
    """
    state = round.state
    if not due or not (room := round.room(reason)):
        return
    found = yield from round.candidates(filter(None, map(state.nodes.get, due)), reason)
    if not found:
        return
    workshop = yield from round.workshop()
    empty = {node.name for node in found if is_empty(state.occupancy.pods_on(node.name))}
    line = _in_line(round, [node for node in found if workshop.stage.is_there(node.name)], due, empty)
    most, avoiding = MOST_NODES, frozenset(due)
    while line:
        head, pools = line[0], state.fleet.pool_names(line[0])
        peers = [node for node in line if state.fleet.pool_names(node) == pools]
        alone = head.name in empty or head.name == round.settings.own_node or rank is Rank.URGENT
        if alone:
            batch = [head] if room.has_place_for(head) and has_turn(head) else []
        else:
            batch = room.batch((node for node in peers if node.name != round.settings.own_node), most)
        yield 20 + len(line) // 2
        if batch:
            round.last_batch = len(batch)
            following = [] if alone or most < MOST_NODES else room.following(batch, peers)
            solution = yield from workshop.relocate(batch, reason, avoiding=avoiding, following=following)
            if solution.works or is_doomed(state, head, reason):
                own_rank = (rank_if_empty or rank) if head.name in empty else rank
                proposal = round.offer(reason, own_rank, batch, solution, detail=due[head.name][1])
                yield from round.settle(workshop, proposal, room)
            elif len(batch) > 1:  # limits, stock or one stubborn pod: smaller batches find out which
                most = (len(batch) + 1) // 2
                continue
            else:
                most = MOST_NODES
                round.wake(state.setbacks.next_end())
        done = {node.name for node in batch or peers}
        line = [node for node in line if node.name not in done]


def _in_line(round: Round, nodes: list[Node], due: Due, empty: set[str]) -> list[Node]:
    """Empty nodes first, so that no pod moves twice; then the longest due.

    Among equals the zones go one by one, since a batch from one zone needs machines in that zone alone.
    """
    own = round.settings.own_node
    return sorted(nodes, key=lambda n: (n.name == own, n.name not in empty, n.ready, due[n.name][0], n.zone, n.name))
