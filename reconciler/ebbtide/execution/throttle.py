"""Holds back the evictions that can wait, while it is in doubt whether kubelets are answering."""

import math

from ebbtide.model.pod import Pod
from ebbtide.state.cluster import ClusterState

_MOST_LAGGING = 2
"""More nodes that are late in stopping pods are a fault of the cluster, and further evictions would add to it."""
_LARGE_WAVE = 20
_NEW_WAVE_AFTER = 600.0
_HEAD_START = 20.0


class Throttle:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.lagging = 0
        """How many Ready nodes have yet to report the end of a pod whose grace period is well over."""
        self._last_sent = -math.inf
        self._scout: Pod | None = None
        """The first pod of a large wave goes alone, or a hundred would have gone before any node could be late."""

    def sent(self, pod: Pod) -> None:
        now = self._state.now()
        is_first = now > self._last_sent + _NEW_WAVE_AFTER
        self._scout = pod if is_first and len(self._state.commitments.departures) >= _LARGE_WAVE else None
        self._last_sent = now

    def objection(self) -> str:
        state, scout = self._state, self._scout
        if scout and state.occupancy.current(scout) and state.now() < self._last_sent + _HEAD_START:
            return f"pod {scout.key} goes first"
        return "several nodes are late in stopping their pods" if self.lagging > _MOST_LAGGING else ""
