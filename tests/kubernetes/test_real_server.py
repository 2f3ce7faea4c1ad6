import anyio.to_thread
import pytest

from ebbtide.model.kinds import NODE, POOL
from ebbtide.ports import ClusterUnavailable
from ebbtide_adapters.kubernetes import Timing, connect
from ebbtide_adapters.testing import node, pool
from tests.support.chart import POOL_CRD
from tests.support.observer import watching
from tests.support.plane import CRD
from tests.support.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.real]


@pytest.fixture
async def cluster(plane):
    async with connect(str(plane.kubeconfig), timing=Timing(max_backoff=0.5, rediscovery=0.1)) as connected:
        yield connected


async def test_a_watch_survives_a_restart_of_the_api_server(plane, cluster):
    plane.load([node("stays"), node("goes")])
    async with watching(cluster, NODE) as seen:
        await eventually(lambda: seen.current)
        plane.stop_api_server()
        await eventually(lambda: not seen.current)
        with pytest.raises(ClusterUnavailable):
            await cluster.get(NODE, "stays")

        await anyio.to_thread.run_sync(plane.start_api_server)
        plane.delete(NODE, "goes")
        plane.create(node("comes"))
        await eventually(lambda: seen.current and set(seen.objects) == {"stays", "comes"})


async def test_a_watch_follows_a_crd_that_comes_and_goes(plane, cluster):
    async with watching(cluster, POOL) as seen:
        await eventually(lambda: seen.current)
        plane.install_crds([POOL_CRD])
        plane.create(pool())
        await eventually(lambda: seen.current and "default" in seen.objects)
        plane.delete(CRD, POOL_CRD["metadata"]["name"])
        await eventually(lambda: plane.get(CRD, POOL_CRD["metadata"]["name"]) is None)
        await eventually(lambda: seen.current and not seen.objects)


async def test_a_list_of_several_pages_is_complete(plane, cluster):
    names = {f"node-{number}" for number in range(120)}
    for name in names:
        plane.create(node(name))
    assert {found["metadata"]["name"] for found in await cluster.list(NODE)} == names
