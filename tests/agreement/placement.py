"""Random placement rules, over few enough names that they often collide."""

from ebbtide.model import keys
from ebbtide_adapters.testing import requirement

APPS = ("web", "db", "cache")
NAMESPACES = ("default", "blue", "green")
ZONES = ("zone-a", "zone-b", "zone-c")
TAINTS = (
    {"key": "dedicated", "value": "batch", "effect": "NoSchedule"},
    {"key": "dedicated", "value": "ml", "effect": "NoExecute"},
    {"key": "flaky", "effect": "NoSchedule"},
    {"key": "busy", "effect": "PreferNoSchedule"},
)
_NODE_LABELS = {keys.ZONE: ZONES, "rack": tuple("abcd"), "generation": tuple("1235")}
_TOPOLOGY_KEYS = (keys.HOSTNAME, keys.ZONE, "rack")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def add_host_ports(chance, pod):
    spec, number = pod["spec"], chance.choice((80, 80, 443))
    port = {"containerPort": number, **_some(chance, protocol=("TCP", "UDP"), hostIP=("0.0.0.0", "10.0.0.1", "::"))}
    if chance.random() < 0.2:
        spec["hostNetwork"] = True
    elif chance.random() < 0.9:
        port["hostPort"] = number
    chance.choice([*spec.get("initContainers", ()), *spec["containers"]])["ports"] = [port]


def add_tolerations(chance, pod):
    def toleration():
        effect = _some(chance, effect=("NoSchedule", "NoExecute", "PreferNoSchedule"))
        key = chance.choice(("dedicated", "dedicated", "flaky", keys.UNSCHEDULABLE, ""))
        if not key or chance.random() < 0.4:
            return {"key": key, "operator": "Exists", **effect}
        return {"key": key, **effect, **_some(chance, operator=("Equal",), value=("batch", "ml"))}

    pod["spec"]["tolerations"] = [toleration() for _ in range(chance.randint(1, 3))]


def node_requirement(chance):
    key, values = chance.choice(list(_NODE_LABELS.items()))
    operator = chance.choice(("In", "In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"))
    if operator in ("Gt", "Lt"):
        return requirement("generation", chance.choice("1234"), operator=operator)
    return requirement(key, *(chance.sample(values, 2) if operator.endswith("In") else ()), operator=operator)


def add_node_affinity(chance, pod):
    if chance.random() < 0.3:
        key, values = chance.choice(list(_NODE_LABELS.items()))
        pod["spec"]["nodeSelector"] = {key: chance.choice(values)}
    if chance.random() < 0.85:
        for _ in range(chance.randint(1, 2)):
            expressions = [node_requirement(chance) for _ in range(chance.choice((0, 1, 1, 1, 1, 2, 2)))]
            _node_terms(pod).append({"matchExpressions": expressions})


def add_named_nodes(chance, pod, names):
    def field():
        return requirement("metadata.name", chance.choice([*names, "gone"]), operator=chance.choice(operators))

    operators = chance.choice((("In",), ("In", "In", "NotIn")))
    for _ in range(chance.randint(1, 5)):
        term = {"matchFields": [field() for _ in range(chance.choice((1, 1, 1, 2)))]}
        _node_terms(pod).append(
            term | ({"matchExpressions": [node_requirement(chance)]} if chance.random() < 0.3 else {})
        )


def add_pod_terms(chance, pod, side):
    def term():
        scope = {}
        if chance.random() < 0.25:
            scope["namespaces"] = chance.sample(NAMESPACES, chance.randint(1, 2))
        if chance.random() < 0.3:
            named = {"matchLabels": {"kubernetes.io/metadata.name": chance.choice(NAMESPACES)}}
            scope["namespaceSelector"] = chance.choice(({}, {"matchLabels": {"team": chance.choice("xy")}}, named))
        selector = _pod_selector(chance, pod, chance.choice(("matchLabelKeys", "mismatchLabelKeys")))
        return {"topologyKey": chance.choices(_TOPOLOGY_KEYS, (3, 1, 1))[0], **selector, **scope}

    terms = [term() for _ in range(chance.choice((1, 1, 2)))]
    pod["spec"].setdefault("affinity", {})[side] = {_REQUIRED: terms}


def add_spread(chance, pod):
    def constraint(key):
        hard = chance.random() < 0.9
        return {
            "topologyKey": key,
            "maxSkew": chance.choice((1, 1, 1, 2, 3)),
            "whenUnsatisfiable": "DoNotSchedule" if hard else "ScheduleAnyway",
            **_pod_selector(chance, pod, "matchLabelKeys"),
            **_some(chance, nodeAffinityPolicy=("Honor", "Ignore"), nodeTaintsPolicy=("Honor", "Honor", "Ignore")),
            **(_some(chance, minDomains=(2, 3, 4, 5)) if hard else {}),
        }

    pod["spec"]["topologySpreadConstraints"] = list(
        map(constraint, chance.sample(_TOPOLOGY_KEYS, chance.choice((1, 1, 2))))
    )
    if "affinity" not in pod["spec"] and chance.random() < 0.3:  # which gives nodeAffinityPolicy something to decide
        _node_terms(pod).append({"matchExpressions": [node_requirement(chance)]})


def _pod_selector(chance, pod, keys_field):
    selector = chance.choices(
        (
            {"matchLabels": {"app": pod["metadata"]["labels"]["app"]}},
            {"matchLabels": {"app": chance.choice(APPS)}},
            {"matchExpressions": [requirement("app", *chance.sample(APPS, 2))]},
            {"matchExpressions": [requirement("app", chance.choice(APPS), operator="NotIn")]},
            {"matchExpressions": [requirement("app", operator=chance.choice(("Exists", "DoesNotExist")))]},
            {},
            None,
        ),
        (6, 3, 3, 2, 1, 1, 1),
    )[0]
    if selector is None:
        return {}
    return {"labelSelector": selector} | ({keys_field: ["revision"]} if chance.random() < 0.25 else {})


def _node_terms(pod):
    rule = pod["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {_REQUIRED: {"nodeSelectorTerms": []}})
    return rule[_REQUIRED]["nodeSelectorTerms"]


def _some(chance, **fields):
    """About half of the fields, each with one of its values."""
    return {name: chance.choice(values) for name, values in fields.items() if chance.random() < 0.5}
