"""A small random cluster, and the settings that it is run with."""

from dataclasses import dataclass, field

from ebbtide import Settings
from ebbtide.model import keys
from ebbtide_adapters.testing import (
    anti_affinity,
    daemonset,
    deployment,
    node,
    pdb,
    pod,
    pool,
    requirement,
    spread,
    statefulset,
)

ZONES = ("zone-a", "zone-b")
CORES = {"small": 2, "medium": 4, "large": 8}
PROTECTED = "karpenter.sh/do-not-disrupt"
CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
RATE_WINDOW = 600

_BUDGETS = (
    [{"nodes": "100%"}],
    [{"nodes": "1"}],
    [{"nodes": "2"}],
    [{"nodes": "30%"}],
    [{"nodes": "1", "reasons": ["Drifted"]}, {"nodes": "2", "reasons": ["Empty", "Underutilized"]}],
    [{"nodes": "2", "per": f"{RATE_WINDOW}s"}],
)
_DAEMON_CORES = 0.1


@dataclass
class App:
    name: str
    stateful: bool
    surge: bool
    budget: dict | None
    """Arguments of its PodDisruptionBudget."""


@dataclass
class Scenario:
    settings: Settings
    provider: dict
    budgets: list
    hard_limit: int | None
    apps: dict[str, App] = field(default_factory=dict)
    objects: list = field(default_factory=list)


def random_scenario(chance):
    settings = Settings(
        scale_up=chance.random() < 0.4,
        drain_priority_config=chance.choice([(), (), ((0, 10), (100, 5))]),
        launch_timeout=90,
        drain_timeout=90,
        surge_timeout=45,
        retry_after=60,
        provider_timeout=20,
    )
    provider = {"boot": 15, "launch_delay": chance.choice([0, 0, 6]), "terminate_delay": chance.choice([0, 0, 8])}
    scenario = Scenario(settings, provider, chance.choice(_BUDGETS), chance.choice([None, None, 60]))
    room = _add_nodes(scenario, chance)
    for index in range(chance.randint(2, 4)):
        _add_app(scenario, chance, f"app{index}", room)
    if chance.random() < 0.2:
        scenario.objects.append(pod("bare", chance.choice(list(room)), cpu="10m"))
    return scenario


def _add_nodes(scenario, chance):
    """Returns the free cores of each."""
    room = {}
    for index in range(chance.randint(3, 6)):
        name, size = f"n{index}", chance.choice(list(CORES))
        unusual = chance.choice([{"pool": None}, {"labels": {CONTROL_PLANE: ""}}, *[{}] * 18])
        scenario.objects.append(node(name, size, zone=ZONES[index % 2], **unusual))
        room[name] = CORES[size] - 2 * _DAEMON_CORES
    allowed = chance.choice([list(CORES), list(CORES), ["small", "large"]])
    scenario.objects.append(
        pool(
            budgets=scenario.budgets,
            requirements=[requirement(keys.INSTANCE_TYPE, *allowed)],
            consolidate_after=chance.choice(["0s", "30s"]),
            termination_grace_period=scenario.hard_limit and f"{scenario.hard_limit}s",
            disruption={"repairAfter": chance.choice(["30s", "Never"])},
        )
    )
    if chance.random() < 0.4:
        scenario.objects.append(daemonset("agent", room, cpu=_DAEMON_CORES, grace=3))
    return room


def _add_app(scenario, chance, name, room):
    cores, homes = chance.choice([0.25, 0.5, 0.9, 1.5]), []
    rule = chance.choice([anti_affinity(name), spread(name, max_skew=2), {}, {}, {}])
    for _ in range(chance.choice([1, 1, 2, 3, 4, 8])):
        fitting = [home for home, free in room.items() if free >= cores and not ("affinity" in rule and home in homes)]
        if fitting:
            homes.append(chance.choice(fitting))
            room[homes[-1]] -= cores
    if not homes:
        return
    stateful = chance.random() < 0.2
    budget = chance.choice([{"max_unavailable": 1}, {"min_available": 1}, None, None, None])
    app = scenario.apps[name] = App(name, stateful, not stateful and len(homes) == 1 and chance.random() < 0.7, budget)
    options = {"cpu": cores, "grace": chance.choice([1, 4, 12]), "priority": chance.choice([0, 100])}
    options["annotations"] = {keys.SURGE: "true"} if app.surge else None
    scenario.objects.append((statefulset if stateful else deployment)(name, homes, rule, **options))
    if budget:
        scenario.objects.append(pdb(name, **budget))
