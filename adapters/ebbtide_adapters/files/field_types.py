"""The types of the fields that Ebbtide reads. An API server checks them; in a file, nobody has.

A dict below is an object whose fields may be absent, and whose other fields are ignored. Pools have a
stricter reader of their own.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec

from ebbtide.model import kinds
from ebbtide.model.errors import InputError
from ebbtide.model.kinds import Kind, Manifest, key_of
from ebbtide.model.storage import MIGRATED

_Fields = dict[str, Any]

_INTEGER = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
_COUNT = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_LONG = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_SCALAR = str | int | float | bool
"""Text that YAML may have left unquoted."""
_AMOUNT = str | int | float
_LABELS = dict[str, _SCALAR | None]
_QUANTITIES = dict[str, _AMOUNT]


def _texts(*names: str) -> _Fields:
    return dict.fromkeys(names, str)


_META = {
    **_texts("name", "generateName", "namespace", "uid", "creationTimestamp", "deletionTimestamp"),
    "resourceVersion": str | int,
    "generation": _LONG,
    "deletionGracePeriodSeconds": _LONG,
    "labels": _LABELS,
    "annotations": _LABELS,
    "finalizers": [str],
    "ownerReferences": [{**_texts("apiVersion", "kind", "name", "uid"), "controller": bool}],
}
_CONDITIONS = [{**_texts("type", "reason", "lastTransitionTime"), "status": str | bool}]
_EXPRESSIONS = [{**_texts("key", "operator"), "values": [_SCALAR]}]
_SELECTOR = {"matchLabels": _LABELS, "matchExpressions": _EXPRESSIONS}
_NODE_TERM = {"matchExpressions": _EXPRESSIONS, "matchFields": _EXPRESSIONS}
_NODE_TERMS = {"nodeSelectorTerms": [_NODE_TERM]}
_POD_MATCH = {"topologyKey": str, "labelSelector": _SELECTOR, "matchLabelKeys": [str], "mismatchLabelKeys": [str]}
_POD_TERM = {**_POD_MATCH, "namespaces": [str], "namespaceSelector": _SELECTOR}
_REQUIRED, _PREFERRED = (f"{how}DuringSchedulingIgnoredDuringExecution" for how in ("required", "preferred"))
_POD_AFFINITY = {_REQUIRED: [_POD_TERM], _PREFERRED: [{"weight": _COUNT, "podAffinityTerm": _POD_TERM}]}
_TAINT = {**_texts("key", "effect"), "value": _SCALAR}
_RESOURCES = {"requests": _QUANTITIES, "limits": _QUANTITIES}
_STORAGE = {"storageClassName": str, "accessModes": [str], "volumeMode": str}
_CLAIM_SPEC = {**_STORAGE, "volumeName": str, "resources": _RESOURCES, "selector": _SELECTOR}
_DISKS = {source: {field: str, "readOnly": bool} for source, (_, field) in MIGRATED.items()}
_CONTAINER = {
    **_texts("name", "restartPolicy"),
    "resources": _RESOURCES,
    "ports": [{**_texts("protocol", "hostIP"), "hostPort": _COUNT, "containerPort": _COUNT}],
    "restartPolicyRules": [{"action": str}],
}
_POD_VOLUME = {
    "name": str,
    "persistentVolumeClaim": {"claimName": str},
    "ephemeral": {"volumeClaimTemplate": {"spec": _CLAIM_SPEC}},
    "emptyDir": dict[str, Any] | None,
    **_DISKS,
}
_SPREAD = {
    **_POD_MATCH,
    **_texts("whenUnsatisfiable", "nodeAffinityPolicy", "nodeTaintsPolicy"),
    "maxSkew": _COUNT,
    "minDomains": _COUNT,
}
_POD_SPEC = {
    **_texts("nodeName", "schedulerName", "priorityClassName"),
    "priority": _INTEGER,
    "terminationGracePeriodSeconds": _LONG,
    "hostNetwork": bool,
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "resources": _RESOURCES,
    "overhead": _QUANTITIES,
    "nodeSelector": _LABELS,
    "affinity": {
        "nodeAffinity": {_REQUIRED: _NODE_TERMS, _PREFERRED: [{"weight": _COUNT, "preference": _NODE_TERM}]},
        "podAffinity": _POD_AFFINITY,
        "podAntiAffinity": _POD_AFFINITY,
    },
    "tolerations": [{**_TAINT, "operator": str, "tolerationSeconds": _LONG}],
    "topologySpreadConstraints": [_SPREAD],
    "schedulingGates": [{"name": str}],
    "volumes": [_POD_VOLUME],
}
_CONTAINER_STATUSES = [{"name": str, "resources": _RESOURCES, "allocatedResources": _QUANTITIES}]
_STRATEGY = {"type": str, "rollingUpdate": {"partition": _COUNT}}
_WORKLOAD = {
    "spec": {
        "replicas": _COUNT,
        "paused": bool,
        "podManagementPolicy": str,
        "selector": _SELECTOR,
        "strategy": _STRATEGY,
        "updateStrategy": _STRATEGY,
        "template": {"metadata": {"labels": _LABELS, "annotations": _LABELS}, "spec": _POD_SPEC},
    },
    "status": {
        **dict.fromkeys(("replicas", "readyReplicas", "availableReplicas", "updatedReplicas", "numberReady"), _COUNT),
        "conditions": _CONDITIONS,
    },
}
_BODIES: dict[Kind, _Fields] = {
    kinds.NODE: {
        "spec": {"providerID": str, "unschedulable": bool, "taints": [_TAINT]},
        "status": {"capacity": _QUANTITIES, "allocatable": _QUANTITIES, "conditions": _CONDITIONS},
    },
    kinds.POD: {
        "spec": _POD_SPEC,
        "status": {
            **_texts("phase", "startTime", "nominatedNodeName"),
            "conditions": _CONDITIONS,
            "containerStatuses": _CONTAINER_STATUSES,
            "initContainerStatuses": _CONTAINER_STATUSES,
        },
    },
    kinds.PDB: {
        "spec": {
            "selector": _SELECTOR,
            "unhealthyPodEvictionPolicy": str,
            **dict.fromkeys(
                ("minAvailable", "maxUnavailable"), _COUNT | Annotated[str, msgspec.Meta(pattern=r"^\d{1,9}%?$")]
            ),
        },
        "status": {
            **dict.fromkeys(("disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"), _INTEGER),
            "observedGeneration": _LONG,
            "disruptedPods": dict[str, str],
        },
    },
    **dict.fromkeys((kinds.DAEMON_SET, kinds.DEPLOYMENT, kinds.REPLICA_SET, kinds.STATEFUL_SET), _WORKLOAD),
    kinds.VOLUME_CLAIM: {"spec": _CLAIM_SPEC, "status": {"phase": str}},
    kinds.VOLUME: {
        "spec": {
            **_STORAGE,
            **_DISKS,
            "capacity": _QUANTITIES,
            "csi": _texts("driver", "volumeHandle"),
            "claimRef": _texts("namespace", "name"),
            "nodeAffinity": {"required": _NODE_TERMS},
        },
        "status": {"phase": str},
    },
    kinds.STORAGE_CLASS: {
        **_texts("provisioner", "volumeBindingMode"),
        "allowedTopologies": [{"matchLabelExpressions": _EXPRESSIONS}],
    },
    kinds.STORAGE_CAPACITY: {"storageClassName": str, "nodeTopology": _SELECTOR},
    kinds.CSI_NODE: {"spec": {"drivers": [{"name": str, "allocatable": {"count": _COUNT}}]}},
    kinds.CSI_DRIVER: {"spec": {"storageCapacity": bool, "attachRequired": bool}},
    kinds.VOLUME_ATTACHMENT: {"spec": {"nodeName": str, "source": {"persistentVolumeName": str}}},
    kinds.NODE_CLAIM: {"status": {**_texts("nodeName", "providerID"), "conditions": _CONDITIONS}},
    kinds.CONFIG_MAP: {"data": _LABELS},
}

_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a decimal number",
    "bool": "a boolean",
    "object": "a map",
    "array": "a list",
}


def check_field_types(kind: Kind, manifest: Manifest) -> Manifest:
    """The manifest with its null fields absent. Raises InputError with the whole path of a field that is wrong."""
    with suppress(msgspec.ValidationError):
        msgspec.convert(manifest, _schema(kind))
        return manifest
    cleaned: Manifest = _without_nulls(manifest, _fields(kind))
    try:
        msgspec.convert(cleaned, _schema(kind))
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$")
        raise InputError(
            _in_plain_words(problem),
            subject=f"{kind.name} {key_of(kind, manifest)[:300]}",
            field=path.strip(".`").replace("[...]", ".*"),
        ) from None
    return cleaned


def _fields(kind: Kind) -> _Fields:
    return {"metadata": _META, **_BODIES.get(kind, {})}


def _without_nulls(value: Any, declared: Any) -> Any:
    if isinstance(value, list) and isinstance(declared, list):
        return [_without_nulls(item, declared[0]) for item in value]
    if isinstance(value, dict) and isinstance(declared, dict):
        return {
            name: _without_nulls(inner, declared.get(name))
            for name, inner in value.items()
            if inner is not None or name not in declared or name == "emptyDir"  # a bare `emptyDir:` is one
        }
    return value


@cache
def _schema(kind: Kind) -> Any:
    return _type_of(_fields(kind))


def _type_of(declared: Any) -> Any:
    if isinstance(declared, list):
        return list.__class_getitem__(_type_of(declared[0]))
    if isinstance(declared, dict):
        fields = [(name, _type_of(inner), None) for name, inner in declared.items()]
        return msgspec.defstruct("Fields", fields, gc=False)
    return declared


def _in_plain_words(problem: str) -> str:
    def words(types: re.Match[str]) -> str:
        names = types[1].removesuffix(" | null").split(" | ")
        return " or ".join(_WORDS.get(name, name) for name in names)

    if "matching regex" in problem:
        return "must be a count or a percentage, such as 1 or 25%"
    return re.sub(r"`(.*?)`", words, problem).replace("Expected", "must be").replace(", got", ", not")
