"""`--provider fake`."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from ebbtide.model.errors import InputError, reading
from ebbtide.model.units import parse_duration
from ebbtide.ports import Clock, ProviderContext
from ebbtide_adapters.fake.background import in_background
from ebbtide_adapters.fake.cluster import MemoryCluster
from ebbtide_adapters.fake.kubelets import Kubelets
from ebbtide_adapters.fake.machines import is_fake
from ebbtide_adapters.fake.provider import FakeProvider

_DEFAULTS = {"kubelet": "true", "boot": "5s", "pod-start": "1s", "launch-delay": "0s", "terminate-delay": "0s"}


@asynccontextmanager
async def open_provider(context: ProviderContext) -> AsyncIterator[FakeProvider]:
    """The fake provider on the context's cluster, with kubelets for its nodes unless `kubelet=false`."""
    if unknown := sorted(context.options.keys() - _DEFAULTS.keys()):
        raise InputError(f"is not an option of the fake provider, which has {', '.join(_DEFAULTS)}", field=unknown[0])
    options = {**_DEFAULTS, **context.options}
    if options["kubelet"] not in ("true", "false"):
        raise InputError("must be true or false", field="kubelet")
    cluster, pod_start = context.cluster or MemoryCluster(), _seconds(options, "pod-start")
    clock = cluster.clock if isinstance(cluster, MemoryCluster) else Clock()
    provider = FakeProvider(
        cluster,
        context.catalog,
        clock,
        boot=_seconds(options, "boot"),
        launch_delay=_seconds(options, "launch-delay"),
        terminate_delay=_seconds(options, "terminate-delay"),
        read_only=context.read_only,
    )
    async with in_background(provider.run) as tasks:
        if options["kubelet"] == "true" and not context.read_only:
            tasks.start_soon(Kubelets(cluster, clock, pod_start=pod_start, serves=is_fake).run)
        yield provider


def _seconds(options: Mapping[str, str], name: str) -> float:
    with reading(name):
        return parse_duration(options[name])
