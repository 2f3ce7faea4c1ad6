"""Every test here runs against the real control plane and against the in-memory cluster that stands in for it."""

import anyio
import pytest

from ebbtide_adapters.fake import MemoryCluster, VirtualClock, VirtualLoop
from ebbtide_adapters.kubernetes import connect
from ebbtide_adapters.testing import NOW, flatten


@pytest.fixture(params=["memory", pytest.param("real", marks=pytest.mark.real)])
def implementation(request):
    return request.param


@pytest.fixture
def anyio_backend(implementation):
    return "asyncio", {"loop_factory": VirtualLoop} if implementation == "memory" else {}


@pytest.fixture
async def start(implementation, request):
    """`start(*manifests)` returns a Cluster that holds them. With `controllers=True` the controllers run too."""
    if implementation == "real":
        plane = request.getfixturevalue("plane")

        def start_real(*manifests, controllers=False, scheduler=False):
            plane.load(flatten(*manifests))
            plane.start_controllers(manager=controllers, scheduler=scheduler)
            return cluster

        async with connect(str(plane.kubeconfig)) as cluster:
            yield start_real
        return

    def start_memory(*manifests, controllers=False, scheduler=False):
        # The real plane has no kubelets, so here too no new pod becomes Ready unless the test says so.
        memory = MemoryCluster(flatten(*manifests), VirtualClock(NOW), pod_start=3600)
        if controllers or scheduler:
            tasks.start_soon(memory.run)
        return memory

    async with anyio.create_task_group() as tasks:
        yield start_memory
        tasks.cancel_scope.cancel()
