import secrets

import pytest

from ebbtide.ports import Clock, ProviderContext
from ebbtide_adapters.clusterapi import open_provider
from ebbtide_adapters.fake import FaultyCluster
from ebbtide_adapters.kubernetes import connect
from tests.clusterapi.stand_in import StandIn, install_crds


@pytest.fixture(scope="module")
def management(_shared_plane):
    """One set of CRDs for a whole module, because the API server slows writes to a new CRD for some seconds."""
    install_crds(_shared_plane)
    yield _shared_plane
    _shared_plane.reset()


@pytest.fixture
def capi(management):
    return StandIn(management, f"fleet-{secrets.token_hex(4)}")


@pytest.fixture
async def api(capi):
    async with connect(str(capi.plane.kubeconfig)) as cluster:
        yield FaultyCluster(cluster, Clock())


@pytest.fixture
def opened(capi, api):
    """Opens a provider, as a new process would."""

    def opened(**context):
        return open_provider(
            ProviderContext({"namespace": capi.namespace, "cluster-name": "prod"}, cluster=api, **context)
        )

    return opened


@pytest.fixture
async def provider(opened):
    async with opened() as provider:
        yield provider
