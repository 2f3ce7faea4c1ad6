"""Random requests and capacities. Amounts are coarse, so that a pod often fits a node exactly."""

_OVERHEAD = {"cpu": "500m", "memory": "512Mi"}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "sandbox"},
    "handler": "sandbox",
    "overhead": {"podFixed": _OVERHEAD},
}
_EXTENDED = {"example.com/gpu": "", "hugepages-2Mi": "Gi", "ephemeral-storage": "G"}


def allocatable(chance):
    room = {"cpu": str(chance.randint(3, 8)), "memory": f"{chance.randint(4, 9)}Gi"}
    room["pods"] = str(chance.choice((3, 4, 5, 110, 110, 110, 110, 110)))
    return room | {name: f"{chance.randint(0, 4)}{unit}" for name, unit in _EXTENDED.items() if chance.random() < 0.85}


def add_requests(chance, pod):
    pod["spec"]["containers"] = [_container(chance, pod, f"main-{index}") for index in range(chance.randint(1, 3))]


def add_init_containers(chance, pod):
    pod["spec"]["initContainers"] = [
        _container(chance, pod, f"init-{index}") | ({"restartPolicy": "Always"} if chance.random() < 0.5 else {})
        for index in range(chance.randint(1, 4))
    ]


def add_extended_resources(chance, pod):
    name, unit = chance.choice(list(_EXTENDED.items()))
    resources = chance.choice(_containers(pod))["resources"]
    resources.setdefault("limits", {})[name] = f"{chance.choice((0, 1, 1, 2))}{unit}"
    if "cpu" not in resources["limits"]:  # huge pages are refused on their own
        resources.setdefault("requests", {}).setdefault("cpu", "0")


def add_pod_level_requests(chance, pod):
    """The API server wants them to be at least the containers' total."""
    name, unit = chance.choice((("cpu", ""), ("memory", "Gi")))
    for container in _containers(pod):
        for amounts in container["resources"].values():
            if name in amounts:
                amounts[name] = f"0.125{unit}"
    amount = f"{chance.randint(1, 5 if _is_pending(pod) else 2)}{unit}"
    pod["spec"]["resources"] = {chance.choice(("requests", "requests", "limits")): {name: amount}}


def add_overhead(pod):
    pod["spec"] |= {"runtimeClassName": "sandbox", "overhead": _OVERHEAD}


def resizing_status(chance, pod):
    """The status of a pod whose containers hold other amounts than its spec asks for."""

    def report(container):
        status = {"name": container["name"], "image": container["image"], "imageID": "", "ready": True}
        if chance.random() < 0.8:
            status["resources"] = {"requests": _amounts(chance, 3)}
        if chance.random() < 0.6:
            status["allocatedResources"] = _amounts(chance, 3)
        return status

    reason = chance.choice(("Infeasible", "Deferred", None))
    return {
        "phase": "Running",
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else [],
        "containerStatuses": list(map(report, pod["spec"]["containers"])),
        "initContainerStatuses": list(map(report, pod["spec"].get("initContainers", ()))),
    }


def _is_pending(pod):
    return "nodeName" not in pod["spec"]


def _containers(pod):
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def _container(chance, pod, name):
    resources = {chance.choice(("requests", "requests", "limits")): _amounts(chance, 5 if _is_pending(pod) else 1)}
    return {"name": name, "image": "app.invalid/app", "resources": resources}


def _amounts(chance, most):
    amounts = {"cpu": f"{500 * chance.randint(0, most)}m", "memory": f"{512 * chance.randint(0, most)}Mi"}
    return {name: amount for name, amount in amounts.items() if chance.random() < 0.85}
