"""A pod's total request, computed as kube-scheduler does."""

from collections import Counter

from ebbtide.model.errors import reading
from ebbtide.model.kinds import Manifest
from ebbtide.model.units import parse_resources

_SCORED_DEFAULTS = {"cpu": 100, "memory": 200 * 2**20}


def is_sidecar(container: Manifest) -> bool:
    return container.get("restartPolicy") == "Always"


def _requested(resources: Manifest | None) -> dict[str, int]:
    # Templates and hand-written pods have not been through the API server, which defaults a request to its limit.
    resources = resources or {}
    with reading("resources.limits"):
        limits = parse_resources(resources.get("limits"))
    with reading("resources.requests"):
        return limits | parse_resources(resources.get("requests"))


def _while_resizing(wanted: dict[str, int], status: Manifest | None, infeasible: bool) -> dict[str, int]:
    if not status or status.get("resources") is None:
        return wanted
    actual = Counter(parse_resources(status["resources"].get("requests")))
    actual |= Counter(parse_resources(status.get("allocatedResources")))
    return {**dict.fromkeys(wanted, 0), **(actual if infeasible else actual | Counter(wanted))}


def pod_request(spec: Manifest, statuses: dict[str, Manifest], infeasible: bool, *, scored: bool) -> dict[str, int]:
    """`statuses` are container statuses by name; `infeasible` says that a pending resize was refused."""
    defaults = _SCORED_DEFAULTS if scored else {}

    def of(container: Manifest, resizable: bool) -> Counter[str]:
        status = statuses.get(container.get("name", "")) if resizable else None
        return Counter(defaults | _while_resizing(_requested(container.get("resources")), status, infeasible))

    sidecars, peak = Counter[str](), Counter[str]()
    for index, container in enumerate(spec.get("initContainers") or ()):
        with reading(f"initContainers[{index}]"):
            if is_sidecar(container):
                sidecars += of(container, resizable=True)
            else:
                peak |= sidecars + of(container, resizable=False)
    running = sidecars
    for index, container in enumerate(spec.get("containers") or ()):
        with reading(f"containers[{index}]"):
            running = running + of(container, resizable=True)
    total = running | peak
    pod_level = spec.get("resources") or {}
    for name, amount in _requested(pod_level).items():
        explicit = name in (pod_level.get("requests") or {}) or not total[name]
        if explicit and (name in ("cpu", "memory") or name.startswith("hugepages-")):
            total[name] = amount
    with reading("overhead"):
        return dict(total + Counter(parse_resources(spec.get("overhead"))))
