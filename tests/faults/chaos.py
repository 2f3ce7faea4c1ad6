"""Everything that users, the API server and the cloud do to a run."""

import math
from contextlib import suppress
from random import Random

from ebbtide import InputError, operations
from ebbtide.model import keys, kinds
from ebbtide.ports import ClusterUnavailable, Conflict, NotFound, ProviderError, ProviderUnavailable
from ebbtide_adapters.fake import Defect, Fault
from tests.faults.checker import (
    LONGEST_WATCH_DELAY,
    SLOW_CALL,
    USER_TAINT,
    annotations,
    is_active,
    is_ready,
    taint_keys,
    users_marks,
)
from tests.faults.scenario import CORES, PROTECTED

_BUSY, _DOWN = ClusterUnavailable("injected"), ProviderUnavailable("injected")
_CLUSTER_FAULTS = (
    Fault(_BUSY),
    Fault(_BUSY, after=True),
    Fault(delay=SLOW_CALL),
    Fault(delay=SLOW_CALL, after=True),
    Fault(delay=math.inf),
)
_PROVIDER_FAULTS = (Fault(_DOWN), Fault(_DOWN, after=True), Fault(ProviderError("injected")), Fault(delay=math.inf))
_WATCHED = (None, kinds.POD, kinds.NODE, kinds.PDB, kinds.REPLICA_SET, kinds.CONFIG_MAP)


class Chaos:
    def __init__(self, world, scenario, checker, chance):
        self.log = []
        self._world, self._scenario, self._checker, self._chance = world, scenario, checker, chance
        self._cluster = world.cluster
        self._fault_rate = chance.choice([0, 0.05, 0.2])
        self._watch_delay = chance.choice([0, 0.3, LONGEST_WATCH_DELAY])
        self._broken = set()
        # A stream of its own, so that a change in the number of calls does not change what users do.
        self._noise = Random(chance.random())
        world.provider.faults.choose = lambda call: self._fault(call, _PROVIDER_FAULTS)
        self._connect()

    def _connect(self):
        client = self._world.client
        client.faults.choose = lambda call: self._fault(call, _CLUSTER_FAULTS)
        client.watch_delay = lambda kind: self._watch_delay and self._noise.uniform(0, self._watch_delay)
        client.repeat_events = self._chance.random() < 0.2

    def _fault(self, call, faults):
        self._checker.saw(call)
        return self._noise.choice(faults) if self._noise.random() < self._fault_rate else None

    async def strike(self):
        weights = {
            self._kill: 6,
            self._scale: 4,
            self._drift: 4,
            self._protect: 2,
            self._delete_pod: 1,
            self._mark_node: 2,
            self._abort: 2,
            self._untaint: 1,
            self._pause: 2,
            self._cut_api: 2,
            self._cut_watch: 3,
            self._spoil_launch: 2,
            self._sell_out: 1,
            self._interrupt: 1,
            self._break_node: 1,
            self._break_app: 1,
        }
        action = self._chance.choices(list(weights), list(weights.values()))[0]
        began = self._world.timeline.now
        if action in (self._abort, self._untaint, self._delete_pod, self._break_node):
            self._checker.upset_at = began
        with suppress(NotFound, Conflict, InputError):  # like any user, it may be too late
            self.log.append((round(began, 3), action.__name__.lstrip("_"), await action()))

    async def calm_down(self):
        """End every fault, and lift what would rightly keep the cluster from settling."""
        world = self._world
        self._fault_rate = self._watch_delay = 0
        world.provider.limit(1000)
        world.cluster.keep_unready(None)
        for name in sorted(self._broken & world.nodes.keys()):
            world.cluster.set_node_ready(name, True)
        for pool in (None, "default"):
            await operations.set_paused(self._cluster, self._scenario.settings.namespace, False, pool)
        for pod in list(world.pods.values()):
            if pod["status"]["phase"] == "Running" and not is_ready(pod):
                with suppress(NotFound):
                    await self._cluster.delete(kinds.POD, pod["metadata"]["name"])

    def _node(self):
        """Those that are leaving are the most interesting."""
        nodes = self._world.nodes
        leaving = [name for name, node in nodes.items() if keys.DISRUPTED in taint_keys(node)]
        return self._pick([*nodes, *leaving * 3])

    def _pod(self):
        pods = [pod for pod in self._world.pods.values() if pod["metadata"].get("labels", {}).get("app") != "agent"]
        return self._pick([pod for pod in pods if is_active(pod)])

    def _pick(self, choices):
        if not choices:
            raise NotFound("there is none")
        return choices[int(self._chance.random() * len(choices))]

    async def _kill(self):
        self._world.kill()
        self._connect()
        await self._world.advance(self._chance.choice([0, 2, 20]))
        await self._world.restart()

    async def _scale(self):
        app, replicas = self._pick(list(self._scenario.apps.values())), self._chance.choice([0, 1, 1, 2, 4, 6])
        kind = kinds.STATEFUL_SET if app.stateful else kinds.DEPLOYMENT
        await self._cluster.patch(kind, app.name, {"spec": {"replicas": replicas}})
        return app.name, replicas

    async def _drift(self):
        self._world.provider.mark_drifted(name := self._node())
        return name

    async def _protect(self):
        pod = self._pod()
        name, value = pod["metadata"]["name"], None if PROTECTED in annotations(pod) else "true"
        await self._cluster.patch(kinds.POD, name, {"metadata": {"annotations": {PROTECTED: value}}})
        return name, value

    async def _delete_pod(self):
        await self._cluster.delete(kinds.POD, name := self._pod()["metadata"]["name"])
        return name

    async def _mark_node(self):
        """Cordon or uncordon it, or set or remove a taint of the user's own."""
        node = self._world.nodes[name := self._node()]
        cordoned, tainted = users_marks(node)
        cordoned, tainted = self._checker.wishes[name] = self._pick([(not cordoned, tainted), (cordoned, not tainted)])
        taints = [taint for taint in node["spec"].get("taints") or () if taint["key"] != USER_TAINT]
        taints += [{"key": USER_TAINT, "effect": "NoSchedule"}] if tainted else []
        await self._set_spec(node, unschedulable=cordoned, taints=taints)
        return name, cordoned, tainted

    async def _abort(self):
        # Dated back, so that the hour of rest is over within the run.
        return await operations.abort(self._cluster, self._node(), self._world.clock.now() - 3500)

    async def _untaint(self):
        """By hand, which is too late once the machine has been told to go."""
        node = self._world.nodes[name := self._node()]
        if '"terminating"' in annotations(node).get(keys.COMMAND, '"terminating"'):
            raise NotFound("it is not draining")
        taints = [taint for taint in node["spec"].get("taints") or () if taint["key"] != keys.DISRUPTED]
        await self._set_spec(node, taints=taints)
        return name

    async def _set_spec(self, node, **spec):
        version = {"resourceVersion": node["metadata"]["resourceVersion"]}
        await self._cluster.patch(kinds.NODE, node["metadata"]["name"], {"metadata": version, "spec": spec})

    async def _pause(self):
        paused = self._chance.random() < 0.6
        pools = [self._pick([None, "default"])] if paused else [None, "default"]
        for pool in pools:
            await operations.set_paused(self._cluster, self._scenario.settings.namespace, paused, pool)
        return paused, pools

    async def _cut_api(self):
        self._world.client.go_down(seconds := self._pick([3, 15, 50]))
        return seconds

    async def _cut_watch(self):
        kind, seconds = self._pick(_WATCHED), self._pick([0, 10, 70])
        self._world.client.break_watches(seconds, kind)
        if kind in (None, kinds.CONFIG_MAP):
            self._checker.pause_hidden_until = max(self._checker.pause_hidden_until, self._world.timeline.now + seconds)
        return kind and kind.name, seconds

    async def _spoil_launch(self):
        defect = self._pick([Defect(never_ready=True), Defect(allocatable={"cpu": 1900})])
        self._world.provider.spoil(defect)
        return defect

    async def _sell_out(self):
        self._world.provider.limit(0, size := self._pick(list(CORES)))
        return size

    async def _interrupt(self):
        self._checker.doomed.add(name := self._node())
        self._world.provider.interrupt(name, after=60)
        return name

    async def _break_node(self):
        if is_ready(self._world.nodes[name := self._node()]):
            self._broken.add(name)
            self._world.cluster.set_node_ready(name, False)
        return name

    async def _break_app(self):
        app = self._pick(list(self._scenario.apps))
        self._world.cluster.keep_unready(lambda pod: pod["metadata"].get("labels", {}).get("app") == app)
        return app
