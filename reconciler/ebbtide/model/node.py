"""A node, reduced to what scheduling and disruption need."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ebbtide.model import keys
from ebbtide.model.errors import InputError, reading
from ebbtide.model.kinds import Manifest
from ebbtide.model.offering import ON_DEMAND, RESERVED, SPOT
from ebbtide.model.pod_manifest import is_true
from ebbtide.model.selectors import Labels, Taint, parse_labels, parse_taints
from ebbtide.model.units import Resources, optional_time, parse_resources

DISRUPTED_TAINT = Taint(keys.DISRUPTED, "NoSchedule")

_CAPACITY_LABELS = {
    "eks.amazonaws.com/capacityType": {"SPOT": SPOT, "ON_DEMAND": ON_DEMAND, "CAPACITY_BLOCK": RESERVED},
    "cloud.google.com/gke-spot": {"true": SPOT},
    "cloud.google.com/gke-preemptible": {"true": SPOT},
    "cloud.google.com/gke-provisioning": {"spot": SPOT, "preemptible": SPOT},
    "kubernetes.azure.com/scalesetpriority": {"spot": SPOT},
    "kubernetes.azure.com/priority": {"spot": SPOT},
}
_RELEVANT_ANNOTATIONS = ("ebbtide.dev/", "karpenter.sh/", "cluster-autoscaler.kubernetes.io/", *keys.DELAY_DELETION)


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: Labels
    allocatable: Resources
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    uid: str = ""
    provider_id: str = ""
    capacity: Resources = field(default_factory=dict)
    annotations: Labels = field(default_factory=dict)
    created: float | None = None
    deleting: bool = False
    ready: bool = False
    ready_changed: float | None = None
    claim: str = ""
    """The NodeClaim among its owners."""
    attach_limits: Mapping[str, int] = field(default_factory=dict)
    """By CSI driver, from its CSINode."""
    attached: tuple[str, ...] = ()
    """PersistentVolumes, from VolumeAttachments."""

    @property
    def instance_type(self) -> str:
        return self.labels.get(keys.INSTANCE_TYPE) or self.labels.get("beta.kubernetes.io/instance-type", "")

    @property
    def zone(self) -> str:
        return self.labels.get(keys.ZONE) or self.labels.get("failure-domain.beta.kubernetes.io/zone", "")

    @property
    def capacity_type(self) -> str:
        if keys.CAPACITY_TYPE in self.labels:
            return self.labels[keys.CAPACITY_TYPE]
        for key, meanings in _CAPACITY_LABELS.items():
            if (value := self.labels.get(key, "")) in meanings:
                return meanings[value]
        return ON_DEMAND

    def taint(self, key: str) -> Taint | None:
        return next((taint for taint in self.taints if taint.key == key), None)

    def moment(self, annotation: str) -> float | None:
        """The time that one of our annotations holds. One that was edited into nonsense counts as absent."""
        with suppress(InputError):
            return optional_time(self.annotations.get(annotation))
        return None


def read_node(manifest: Manifest) -> Node:
    meta, spec, status = manifest["metadata"], manifest.get("spec") or {}, manifest.get("status") or {}
    with reading("metadata.labels"):
        labels = parse_labels(meta.get("labels"))
    with reading("metadata.annotations"):
        annotations = parse_labels(meta.get("annotations"))
    with reading("metadata.creationTimestamp"):
        created = optional_time(meta.get("creationTimestamp"))
    with reading("spec.taints"):
        taints = parse_taints(spec.get("taints"))
    with reading("status.capacity"):
        capacity = parse_resources(status.get("capacity"))
    with reading("status.allocatable"):
        allocatable = parse_resources(status.get("allocatable")) or capacity
    with reading("status.conditions"):
        ready: Manifest = next((item for item in status.get("conditions") or () if item["type"] == "Ready"), {})
        ready_changed = optional_time(ready.get("lastTransitionTime"))
    return Node(
        name=meta["name"],
        labels=labels,
        allocatable=allocatable,
        taints=taints,
        cordoned=bool(spec.get("unschedulable")),
        uid=meta.get("uid") or "",
        provider_id=spec.get("providerID") or "",
        capacity=capacity or allocatable,
        annotations={key: value for key, value in annotations.items() if key.startswith(_RELEVANT_ANNOTATIONS)},
        created=created,
        deleting=bool(meta.get("deletionTimestamp")),
        ready=is_true(ready),
        ready_changed=ready_changed,
        claim=next((o["name"] for o in meta.get("ownerReferences") or () if o.get("kind") == "NodeClaim"), ""),
    )


class NodeClaim(NamedTuple):
    """Karpenter's record of a machine."""

    name: str
    node: str
    provider_id: str
    drift: str
    drifted_since: float | None


def read_node_claim(manifest: Manifest) -> NodeClaim:
    status = manifest.get("status") or {}
    with reading("status.conditions"):
        drifted: Manifest = next(
            (c for c in status.get("conditions") or () if c["type"] == "Drifted" and is_true(c)), {}
        )
        return NodeClaim(
            name=manifest["metadata"]["name"],
            node=status.get("nodeName") or "",
            provider_id=status.get("providerID") or "",
            drift=(drifted.get("reason") or "Drifted") if drifted else "",
            drifted_since=optional_time(drifted.get("lastTransitionTime")),
        )
