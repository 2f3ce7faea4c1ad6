"""Label requirements, selectors, taints and tolerations."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from ebbtide.model.errors import InputError
from ebbtide.model.kinds import Manifest

Labels = Mapping[str, str]

COMPARISONS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}
OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", *COMPARISONS)
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Requirement(Struct, frozen=True, gc=False):
    key: str
    operator: str
    values: tuple[str, ...] = ()
    min_values: int = 0
    """On a pool: how many distinct values the options of a launch must span."""

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value, or None for no label, satisfies the requirement."""
        if self.operator == "In":
            return value in self.values
        if self.operator == "NotIn":
            return value not in self.values
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is None) == (self.operator == "DoesNotExist")
        if value is None or len(self.values) != 1 or not all(map(_INTEGER.fullmatch, (value, self.values[0]))):
            return False
        return bool(COMPARISONS[self.operator](int(value), int(self.values[0])))

    def __str__(self) -> str:
        return f"{self.key} {self.operator}" + (f" [{', '.join(self.values)}]" if self.values else "")


Selector = tuple[Requirement, ...]
"""All requirements must hold, so the empty selector matches everything."""


def matches(selector: Selector, labels: Labels) -> bool:
    for requirement in selector:  # noqa: SIM110 - a generator doubles the cost of this hot call
        if not requirement.accepts(labels.get(requirement.key)):
            return False
    return True


def parse_labels(labels: Manifest | None) -> dict[str, str]:
    """Labels or annotations, with the numbers and booleans of unquoted YAML turned back into text."""
    return {str(key): value if type(value) is str else _as_text(value) for key, value in (labels or {}).items()}


def _as_text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def text_at(manifest: Manifest, field: str) -> str:
    """A field that holds a name. Empty if it is absent."""
    if isinstance(value := manifest.get(field), list | dict):
        raise InputError("must be text", field=field)
    return _as_text(value)


def equalities(labels: Manifest | None) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(parse_labels(labels).items()))


def parse_requirements(expressions: Iterable[Manifest] | None) -> Selector:
    requirements = []
    for expression in expressions or ():
        if expression["operator"] not in OPERATORS:
            raise InputError(f"{expression['operator']!r} is not one of {', '.join(OPERATORS)}", field="operator")
        values = expression.get("values") or []
        if not isinstance(values, list):
            raise InputError("must be a list", field="values")
        requirements.append(Requirement(str(expression["key"]), expression["operator"], tuple(map(_as_text, values))))
    return tuple(requirements)


def parse_selector(selector: Manifest | None) -> Selector | None:
    """A LabelSelector. None, the null selector, matches nothing."""
    if selector is None:
        return None
    return equalities(selector.get("matchLabels")) + parse_requirements(selector.get("matchExpressions"))


class NodeTerm(Struct, frozen=True, gc=False):
    """One of the alternatives of a node affinity."""

    labels: Selector
    names: Selector = ()

    def matches(self, name: str, labels: Labels) -> bool:
        if not self.labels and not self.names:
            return False
        return matches(self.labels, labels) and all(requirement.accepts(name) for requirement in self.names)

    def __str__(self) -> str:
        return " and ".join(map(str, self.labels + self.names)) or "an empty term"


ANY_NODE = NodeTerm((), (Requirement("metadata.name", "Exists"),))


def parse_node_term(term: Manifest) -> NodeTerm:
    return NodeTerm(parse_requirements(term.get("matchExpressions")), parse_requirements(term.get("matchFields")))


def parse_node_terms(required: Manifest | None) -> tuple[NodeTerm, ...] | None:
    """A NodeSelector. None allows every node, and no terms allow none."""
    return None if required is None else tuple(map(parse_node_term, required.get("nodeSelectorTerms") or ()))


class Taint(NamedTuple):
    key: str
    effect: str
    value: str = ""

    def manifest(self) -> Manifest:
        return {"key": self.key, "effect": self.effect, **({"value": self.value} if self.value else {})}

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


def parse_taints(taints: Iterable[Manifest] | None) -> tuple[Taint, ...]:
    return tuple(Taint(str(taint["key"]), str(taint["effect"]), _as_text(taint.get("value"))) for taint in taints or ())


class Toleration(Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


def parse_tolerations(tolerations: Iterable[Manifest] | None) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(
            _as_text(item.get("key")),
            str(item.get("operator") or "Equal"),
            _as_text(item.get("value")),
            _as_text(item.get("effect")),
        )
        for item in tolerations or ()
    )


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    return any(
        each.effect in ("", taint.effect)
        and each.key in ("", taint.key)
        and (each.operator == "Exists" or (each.operator == "Equal" and each.value == taint.value))
        for each in tolerations
    )
