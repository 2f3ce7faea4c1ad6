import pytest

from ebbtide_adapters.kubernetes import Timing, connect
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
async def server():
    async with ScriptedServer().running() as running:
        yield running


@pytest.fixture
def timing():
    """Quick retries. A test of a deadline overrides this fixture with a short one."""
    return Timing(max_backoff=0.02, rediscovery=0.02)


@pytest.fixture
async def cluster(server, timing, tmp_path):
    async with connect(server.kubeconfig(tmp_path / "kubeconfig", token="t"), timing=timing) as connected:
        yield connected
