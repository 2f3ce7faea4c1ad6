"""Nodes and pods as they are, and as they will be once the running commands are done."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from ebbtide.model.node import Node
from ebbtide.model.pod import Owner, Pod, Role, Shape
from ebbtide.state.layout import Layout

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(slots=True, eq=False)
class RoomClaim:
    """Room for a pod's successor. In the projection the pod sits there, and not on its own node."""

    phantom: Pod
    command: str
    target: str | None = None
    """None while no room is known."""
    displaced: bool = False
    """The pod has been told to go, so the next of its controller's pods to bind is taken for its successor."""


def file_under(index: dict[K, dict[str, V]], group: K, key: str, value: V | None) -> None:
    """Set or, with None, remove one entry of a two-level index, leaving no empty group."""
    if value is not None:
        index.setdefault(group, {})[key] = value
    elif group in index:
        index[group].pop(key, None)
        if not index[group]:
            del index[group]


class Occupancy:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, Pod] = {}
        self.pending: dict[str, Pod] = {}
        self.actual = Layout()
        """What the scheduler sees."""
        self.claims: dict[str, RoomClaim] = {}
        """By the UID of the pod that is to move."""
        self._on_node: dict[str, dict[str, Pod]] = {}
        self._owned: dict[Owner, dict[str, Pod]] = {}
        self._unready: dict[Owner, dict[str, Pod]] = {}
        self._nominated: dict[str, dict[str, Pod]] = {}
        self._claims_of: dict[Owner, dict[str, RoomClaim]] = {}
        self._claims_on: dict[str, dict[str, RoomClaim]] = {}
        self._projection: Layout | None = None

    @property
    def projected(self) -> Layout:
        """With leaving nodes tainted, replacements present and claimed room taken. Plans are made against this."""
        return self._projection or self.actual

    def pods_on(self, node: str) -> Collection[Pod]:
        return self._on_node.get(node, {}).values()

    def pods_of(self, owner: Owner | None) -> Collection[Pod]:
        return self._owned.get(owner, {}).values() if owner else ()

    def is_placed(self, shape: Shape) -> bool:
        return bool(self.actual.index.rows[shape])

    def has_unready(self, owner: Owner) -> bool:
        return owner in self._unready

    def nominated_for(self, node: str) -> Pod | None:
        return next(iter(self._nominated.get(node, {}).values()), None)

    def claims_of(self, owner: Owner | None) -> Collection[RoomClaim]:
        return self._claims_of.get(owner, {}).values() if owner else ()

    def is_displacing(self, owner: Owner) -> bool:
        return any(claim.displaced for claim in self.claims_of(owner))

    def claims_on(self, node: str) -> Collection[RoomClaim]:
        return self._claims_on.get(node, {}).values()

    def current(self, pod: Pod) -> Pod | None:
        """The same pod as it is now, and not a namesake."""
        found = self.pods.get(pod.key)
        return found if found and found.uid == pod.uid else None

    def _layouts(self) -> tuple[Layout, ...]:
        return (self.actual, self._projection) if self._projection else (self.actual,)

    def put_node(self, node: Node) -> None:
        is_new = node.name not in self.nodes
        self.drop_planned(node.name)
        self.nodes[node.name] = node
        for layout in self._layouts():
            layout.put_node(node)
        for pod in self.pods_on(node.name) if is_new else ():
            self._seat(pod, present=True)

    def drop_node(self, name: str) -> None:
        del self.nodes[name]
        self.actual.drop_node(name)
        self.drop_planned(name)

    def set_pod(self, key: str, pod: Pod | None) -> None:
        """Add, replace or, with None, remove the pod of this name."""
        before = self.pods.get(key)
        if before:
            self._seat(before, present=False)
            self._file(before, None)
        if pod:
            self.pods[key] = pod
            self._file(pod, pod)
            self._seat(pod, present=True)
        else:
            self.pods.pop(key, None)
        same = before is not None and pod is not None and before.uid == pod.uid
        if (
            before
            and (claim := self.claims.get(before.uid))
            and not (same and pod and pod.active and pod.owner == before.owner)
        ):
            claim.displaced = True
        if pod and pod.node and pod.active and self.claims and not (same and before and before.node):
            if pod.uid in self.claims:  # a Pending pod that a node was launched for
                self.release(self.claims[pod.uid])
            else:
                self._succeed(pod)

    def _file(self, pod: Pod, value: Pod | None) -> None:
        if pod.node:
            file_under(self._on_node, pod.node, pod.key, value)
        elif value and pod.active and pod.role is Role.WORKLOAD:
            self.pending[pod.key] = pod
        else:
            self.pending.pop(pod.key, None)
        if pod.owner:
            file_under(self._owned, pod.owner, pod.key, value)
            if not pod.ready:
                file_under(self._unready, pod.owner, pod.key, value)
        if pod.nominated and not pod.node and pod.active:
            file_under(self._nominated, pod.nominated, pod.key, value)

    def _seat(self, pod: Pod, *, present: bool) -> None:
        if pod.node in self.nodes and not pod.terminal:
            for layout in (self.actual,) if pod.uid in self.claims else self._layouts():
                (layout.add if present else layout.remove)(pod, layout.table.row_of[pod.node])

    def _succeed(self, pod: Pod) -> None:
        waiting = [claim for claim in self.claims_of(pod.owner) if claim.displaced]
        if waiting:
            # A StatefulSet's successor has its predecessor's name; other controllers' pods are interchangeable.
            self.release(max(waiting, key=lambda claim: (claim.phantom.key == pod.key, claim.target == pod.node)))

    def project(self) -> Layout:
        """The projection, to be changed. It exists only while commands run, so an idle cluster is held once."""
        if self._projection is None:
            self._projection = self.actual.fork()
            self._projection.facts = self.actual.facts
        return self._projection

    def end_projection(self) -> None:
        assert not self.claims
        self._projection = None

    def drop_planned(self, name: str) -> None:
        """Take a row out of the projection. Claims on it lose their room."""
        if self._projection and name in self._projection.table.row_of and name not in self.nodes:
            for claim in list(self.claims_on(name)):
                self.retarget(claim, None)
            self._projection.drop_node(name)

    def claim(self, pod: Pod, target: str | None, command: str) -> RoomClaim:
        claim = self.claims.get(pod.uid)
        if claim is None:
            self._seat_in_projection(pod, present=False)
            claim = self.claims[pod.uid] = RoomClaim(replace(pod, deleted_at=None), command, displaced=not pod.active)
            if pod.owner:
                file_under(self._claims_of, pod.owner, pod.uid, claim)
        self.retarget(claim, target)
        return claim

    def retarget(self, claim: RoomClaim, target: str | None) -> None:
        layout = self.project()
        if claim.target:
            layout.remove(claim.phantom, layout.table.row_of[claim.target])
            file_under(self._claims_on, claim.target, claim.phantom.uid, None)
        claim.target = target
        if target:
            layout.add(claim.phantom, layout.table.row_of[target])
            file_under(self._claims_on, target, claim.phantom.uid, claim)

    def release(self, claim: RoomClaim) -> None:
        pod = claim.phantom
        self.retarget(claim, None)
        del self.claims[pod.uid]
        if pod.owner:
            file_under(self._claims_of, pod.owner, pod.uid, None)
        self._seat_in_projection(pod, present=True)

    def _seat_in_projection(self, pod: Pod, *, present: bool) -> None:
        layout, now = self.project(), self.current(pod)
        if now and now.node in self.nodes and not now.terminal:
            (layout.add if present else layout.remove)(now, layout.table.row_of[now.node])
