"""Methods that a host adds: they name nodes, and Ebbtide moves the pods as it does for drift."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.errors import InputError
from ebbtide.model.proposal import Rank
from ebbtide.scheduling.work import Work

_ASK_AGAIN_AFTER = 60.0


@dataclass(frozen=True, slots=True)
class NodeView:
    name: str
    pool: str
    labels: Mapping[str, str]
    created: float | None
    """Unix seconds."""
    pods: tuple[str, ...]
    """`namespace/name` of the pods that would have to move."""


class CustomMethod(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reason(self) -> Reason:
        """Whose budget and rules apply: `Drifted` or `Expired`."""

    async def choose(self, nodes: Sequence[NodeView]) -> Iterable[str]:
        """The names of the nodes that should go, the most pressing first. Asked after changes and once a minute."""


class Hosted:
    timeout = 60.0

    def __init__(self, custom: CustomMethod) -> None:
        if custom.reason not in (Reason.DRIFTED, Reason.EXPIRED):
            raise InputError("must be Drifted or Expired", subject=f"method {custom.name}", field="reason")
        self.name, self._custom = custom.name, custom

    async def search(self, round: Round) -> None:
        round.wake(round.state.now() + _ASK_AGAIN_AFTER)
        chosen = await self._custom.choose(await round.run(self._views(round)))
        due = {name: (float(place), f"{self.name} chose it") for place, name in enumerate(chosen)}
        reason = Reason(self._custom.reason)
        await round.run(replace_nodes(round, due, reason, Rank.DRIFTED if reason is Reason.DRIFTED else Rank.EXPIRED))

    def _views(self, round: Round) -> Work[list[NodeView]]:
        views = []
        for node in list(round.state.nodes.values()):
            yield 15
            if pool := round.state.fleet.pool_of(node):
                pods = tuple(pod.key for pod in round.state.occupancy.pods_on(node.name) if pod.needs_a_place)
                views.append(NodeView(node.name, pool.name, dict(node.labels), node.created, pods))
        return views
