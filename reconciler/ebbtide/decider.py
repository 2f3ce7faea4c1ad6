"""The deciding half, which `plan`, `explain`, `simulate` and `run` all share: the methods and admission."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from random import Random

from ebbtide.admission.admission import Admission
from ebbtide.admission.validation import Validator
from ebbtide.admission.vetoes import Veto
from ebbtide.methods.custom import CustomMethod, Hosted
from ebbtide.methods.drift import Drift
from ebbtide.methods.emptiness import Emptiness
from ebbtide.methods.expiration import Expiration
from ebbtide.methods.interruption import Interruption
from ebbtide.methods.method import Method
from ebbtide.methods.multi_node import MultiNode
from ebbtide.methods.repair import Repair
from ebbtide.methods.runner import Runner
from ebbtide.methods.scale_up import ScaleUp
from ebbtide.methods.single_node import SingleNode
from ebbtide.model.errors import InputError
from ebbtide.model.outcome import Command, Plan
from ebbtide.policy.diagnosis import diagnose, disabled_methods
from ebbtide.policy.planner import Planner
from ebbtide.policy.worth import price_of
from ebbtide.ports import Clock
from ebbtide.scheduling.work import Work, finish, in_slices
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.tally import Tally

DIAGNOSED_NODES = 300
"""The most nodes whose removal is simulated just to say why they stay."""


def enabled_methods(settings: Settings, custom: Sequence[CustomMethod] = ()) -> list[Method]:
    """In the order of the queue."""
    methods: list[Method] = [
        Interruption(),
        Repair(),
        ScaleUp(),
        Drift(),
        Expiration(),
        *map(Hosted, custom),
        Emptiness(),
        MultiNode(settings.multi_node_timeout),
        SingleNode(settings.single_node_timeout),
    ]
    names = [method.name for method in methods]
    if len(set(names)) < len(names):
        raise InputError("two methods have the same name", field="methods")
    disabled = disabled_methods(settings)
    for name in disabled - set(names):
        raise InputError(f"{name!r} is not one of {', '.join(names)}", field="disabled_methods")
    return [method for method in methods if method.name not in disabled]


def pool_problems(state: ClusterState, name: str) -> tuple[str, ...]:
    pool = state.fleet.pools[name]
    error = state.fleet.launch_error(pool) if state.fleet.catalog else ""
    return (*pool.warnings, *([f"it cannot launch: {error}"] if error else ()))


class Decider:
    def __init__(
        self,
        planner: Planner,
        clock: Clock,
        tally: Tally,
        chance: Random,
        start: Callable[[Command], None] = lambda _: None,
        vetoes: Sequence[Veto] = (),
        custom: Sequence[CustomMethod] = (),
    ) -> None:
        self._planner, self._clock = planner, clock
        self.admission = Admission(planner, Validator(planner, chance), clock, tally, start, vetoes)
        methods = enabled_methods(planner.settings, custom)
        self.runners = [Runner(method, planner, self.admission.queue, clock, tally) for method in methods]

    async def plan(self, explain: Collection[str] = ()) -> Plan:
        """What would be started now: each method searches once, nothing ripens, and every claim is released again."""
        state, searches = self._planner.state, {}
        try:
            for runner in self.runners:
                searches[runner.method.name] = (await runner.search_once())[1]
                for _ in range(2):  # occupied drifted nodes wait for a pass in which no empty one is queued
                    await self.admission.sweep(ripening=0)
                self.admission.queue.clear()
                if searches[runner.method.name].timed_out:  # no later search will carry on with its blueprint
                    state.set_surplus(frozenset())
            commands = tuple(holdings.command for holdings in state.commitments.running.values())
            work = diagnose(self._planner, simulations=0 if explain else DIAGNOSED_NODES, thorough=explain)
            verdicts = await in_slices(work, self._clock.breathe)
            await in_slices(self._release(), self._clock.breathe)
        finally:
            state.set_surplus(frozenset())
            finish(self._release())
        cost = price_of(state, state.nodes.values())
        return Plan(
            cost_before=cost,
            cost_after=cost - sum(command.saving for command in commands),
            commands=commands,
            searches={name: search for name, search in searches.items() if name.endswith("-node")},
            nodes=tuple(replace(verdict, verdict="goes") if verdict.command else verdict for verdict in verdicts),
            warnings=tuple(f"pool {name}: {text}" for name in state.fleet.pools for text in pool_problems(state, name)),
        )

    def _release(self) -> Work[None]:
        commitments = self._planner.state.commitments
        for command, holdings in list(commitments.running.items()):
            yield 50 + 15 * len(holdings.claims)
            commitments.end(command)
