"""The one queue that all methods share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ebbtide.model.proposal import Proposal, Rank
from ebbtide.state.topics import Topic, Topics

AGING = 300.0
"""A method that has waited this long for its turn in a pool counts as one rank higher."""
_FORGETTING = 60.0


@dataclass(slots=True, eq=False)
class Entry:
    proposal: Proposal
    submitted: float
    short_since: float | None = None
    """Since when there has been some budget for it, but not enough."""


class ProposalQueue:
    def __init__(self, topics: Topics, now: Callable[[], float]) -> None:
        self._topics, self._now = topics, now
        self._entries: dict[Proposal, Entry] = {}
        self._hungry: dict[tuple[str, str], tuple[float, float]] = {}
        """By method and pool: since when it has waited for a turn, and when it last had a proposal here."""

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, proposal: Proposal) -> bool:
        return proposal in self._entries

    def submit(self, proposal: Proposal) -> None:
        now = self._now()
        self._entries[proposal] = Entry(proposal, now)
        since, last = self._hungry.get(_lane(proposal), (now, now))
        self._hungry[_lane(proposal)] = since if now - last < _FORGETTING else now, now
        self._topics.notify(Topic.QUEUE)

    def withdraw(self, proposal: Proposal, *, served: bool = False) -> None:
        if self._entries.pop(proposal, None):
            now = self._now()
            self._hungry[_lane(proposal)] = now if served else self._hungry[_lane(proposal)][0], now

    def clear(self) -> None:
        self._entries.clear()

    def waiting(self, method: str) -> Sequence[Proposal]:
        return [proposal for proposal in self._entries if proposal.method == method]

    def starved(self, proposal: Proposal) -> bool:
        return self._now() - self._hungry[_lane(proposal)][0] >= AGING

    def in_order(self) -> list[Entry]:
        """By rank, raised by waiting but never to the top; then the pool that has waited longest; then by arrival."""
        now = self._now()

        def place(entry: Entry) -> tuple[float, float, Rank]:
            rank, since = entry.proposal.rank, self._hungry[_lane(entry.proposal)][0]
            return max(rank - (now - since) // AGING, min(rank, Rank.DRIFTED_AND_EMPTY)), since, rank

        return sorted(self._entries.values(), key=place)


def _lane(proposal: Proposal) -> tuple[str, str]:
    return proposal.method, next(iter(proposal.nodes.values()), "")
