import pytest

from ebbtide import Reconciler, Settings


@pytest.fixture
def embed(world):
    """Makes a Reconciler on the world, for a test that runs it as a host would."""

    def embed(client=None, settings=None, **arguments):
        settings = Settings(**settings or {})
        return Reconciler(client or world.client, world.provider, settings=settings, clock=world.clock, **arguments)

    return embed
