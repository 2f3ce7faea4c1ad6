"""DaemonSet pods on an empty node are really evicted, and yet none of them can hold the node for long.

Run it with `python examples/daemonset_evictions.py`. Time is virtual.
"""

import math

from ebbtide import EvictionRefused, Settings
from ebbtide_adapters.fake import Fault, run_virtual
from ebbtide_adapters.testing import NOW, World, catalog, daemonset, node, pool


async def remove_an_empty_node(settings):
    async with World(catalog(), NOW).running() as world:
        world.add(pool(), node("idle"))
        for name, priority in (("refused", 0), ("hanging", 0), ("slow", 2000)):
            world.add(daemonset(name, ["idle"], grace=300, priority=priority))
        world.client.faults.inject(Fault(EvictionRefused("not now")), "evict", name="refused-idle", times=None)
        world.client.faults.inject(Fault(delay=math.inf), "evict", name="hanging-idle", times=None)
        await world.start(settings)
        await world.until(lambda: not world.nodes)

        sent = sorted(call.name for call in world.client.faults.calls if call.verb == "evict")
        print(f"  evictions sent: {', '.join(sent)}")
        for eviction in world.timeline.find("evict"):
            print(f"  accepted: {eviction['pod']}, which has {eviction['grace']} s to stop")
        [tainted], [removed] = world.timeline.find("taint"), world.timeline.find("terminate")
        print(f"  the node was removed {removed['t'] - tainted['t']:.0f} s after its taint")


if __name__ == "__main__":
    print("One eviction is refused, one never gets an answer, and one pod takes five minutes to stop.")
    print("With the default settings:")
    run_virtual(remove_an_empty_node, Settings())
    print("With --drain-priority-config 0:600,1000:600:")
    run_virtual(remove_an_empty_node, Settings(drain_priority_config=((0, 600), (1000, 600))))
