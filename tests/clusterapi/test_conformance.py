import pytest

from ebbtide_adapters.conformance import CHECKS, Subject
from tests.clusterapi.faults import outage

pytestmark = [pytest.mark.real, pytest.mark.anyio]


def awaitable(function):
    async def call(*_):
        return function()

    return call


@pytest.mark.parametrize("check", CHECKS, ids=str)
async def test_the_provider_conforms(check, capi, api, opened):
    capi.add_group(size=1, bounds=(1, 5))
    subject = Subject(
        open=opened,
        machines=awaitable(capi.provider_ids),
        step=awaitable(capi.step),
        patience=20,
        sell_out=awaitable(capi.sell_out),
        outdate=awaitable(capi.change_template),
        outage=lambda: outage(api),
    )

    await check(subject)

    capi.settle()
    assert capi.replicas() == len(capi.list(capi.MACHINE)) == len(capi.provider_ids())
