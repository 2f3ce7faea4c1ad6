"""A consolidation search stops at its deadline, even in the middle of a simulation, and holds up no other method.

Run it with `python examples/consolidation_deadline.py`. Time is virtual: a slice of computing costs one millisecond.
"""

import logging
import sys

from ebbtide import Settings, Survey
from ebbtide_adapters.fake import VirtualClock, run_virtual
from ebbtide_adapters.testing import NOW, World, catalog, deployment, flatten, node, pool


def light_nodes():
    """Forty nodes with two small pods each, and room for all of them on a node of no pool."""
    names = [f"light-{index}" for index in range(40)]
    workloads = [deployment(name, [name, name]) for name in names]
    return flatten(pool(), [node(name) for name in names], node("spare", "xlarge", pool=None), workloads)


def crowded_node():
    """One node with so many pods that simulating its removal takes most of the search."""
    nodes = node("crowded", "xlarge", pods=300), node("spare", "xlarge", pods=300, pool=None)
    return flatten(pool(), nodes, deployment("web", ["crowded"] * 300, cpu="10m", memory="1Mi"))


def settings(timeout):
    return Settings(multi_node_timeout=timeout, disabled_methods="single-node")


async def search(objects, timeout):
    plan = await Survey(objects, catalog(), settings(timeout), VirtualClock(NOW)).plan()
    result, removed = plan.searches["multi-node"], sum(len(command.nodes) for command in plan.commands)
    outcome, took = "timed out" if result.timed_out else "finished", result.seconds * 1000
    print(f"  deadline {timeout * 1000:.0f} ms: {outcome} after {took:.0f} ms, nodes to remove: {removed}")
    return result.seconds


async def main():
    print("What is valid when time runs out is used:")
    await search(light_nodes(), 0.8 * await search(light_nodes(), 60))

    print("A simulation that is cut off is no success:")
    too_short = 0.5 * await search(crowded_node(), 60)
    await search(crowded_node(), too_short)

    print("The other methods go on while every multi-node search times out:")
    logging.disable(logging.WARNING)
    async with World(catalog(), NOW).running() as world:
        world.add(crowded_node(), node("drifted", "small"), node("empty", "small"))
        world.provider.mark_drifted("drifted")
        reconciler = await world.start(settings(too_short))
        await world.advance(20)
        for span in world.commands.values():
            print(f"  at {span.started:4.1f} s {span.command.method} took {', '.join(span.command.nodes)}")
        print(f"  multi-node timeouts counted: {reconciler.statistics().timeouts['multi-node']}")


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="  log: %(message)s")
    run_virtual(main)
