"""Reads Nodes and Pods as docs/operations.md describes them, without Ebbtide's own readers."""

import json

from ebbtide_adapters.testing import node, pool, requirement

_IMAGE = "example.com/image"


def outdated(*names):
    """A pool that never consolidates, and nodes of it that have drifted."""
    return [pool(requirements=[requirement(_IMAGE, "v2")], consolidate_after="Never"), *map(node, names)]


def annotations_of(manifest):
    return manifest["metadata"].get("annotations") or {}


def record_of(node):
    """The command that a node carries. Empty if it has none."""
    return json.loads(annotations_of(node).get("ebbtide.dev/command", "{}"))


def is_tainted(node):
    return any(taint["key"] == "ebbtide.dev/disrupted" for taint in node["spec"].get("taints") or ())


def is_in_service(node):
    balanced = "node.kubernetes.io/exclude-from-external-load-balancers" not in node["metadata"]["labels"]
    return balanced and not is_tainted(node) and not record_of(node)


def is_detached(pod):
    return "ebbtide.dev/handover" in annotations_of(pod)


def serving(pods, app):
    """The nodes of the app's pods that are Ready and not stopping, one entry for each pod."""
    return [
        pod["spec"]["nodeName"]
        for pod in pods
        if pod["metadata"]["labels"]["app"] == app
        and "deletionTimestamp" not in pod["metadata"]
        and any((found["type"], found["status"]) == ("Ready", "True") for found in pod["status"].get("conditions", ()))
    ]
