"""Faults for the fake package's FaultyCluster, by the write that they strike."""

from contextlib import asynccontextmanager

from ebbtide.ports import ClusterUnavailable
from ebbtide_adapters.fake import Fault

WRITES = ("patch", "delete")


def count_writes(api):
    return sum(call.verb in WRITES for call in api.faults.calls)


def lose_reply(api, write, before_each_call=lambda: None):
    """That write from now on takes effect, but its caller never hears so."""
    unlucky = count_writes(api) + write

    def choose(call):
        before_each_call()
        lost = call.verb in WRITES and count_writes(api) == unlucky
        return Fault(ClusterUnavailable("no reply"), after=True) if lost else None

    api.faults.choose = choose


@asynccontextmanager
async def outage(api):
    api.faults.inject(Fault(ClusterUnavailable("connection refused")), times=None)
    yield
    api.faults.clear()
