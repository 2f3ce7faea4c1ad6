"""Ebbtide takes nodes out of a Kubernetes cluster without hurting what runs on it.

What is exported here, and the module `ebbtide.events`, is the public API. Everything else may change.
"""

from ebbtide.admission.vetoes import Disruption, Veto
from ebbtide.methods.custom import CustomMethod, NodeView
from ebbtide.model.budget import Reason
from ebbtide.model.errors import InputError
from ebbtide.model.offering import Instance, Interruption, LaunchRequest, Offering, Quota
from ebbtide.model.outcome import Command, Statistics
from ebbtide.model.selectors import Taint
from ebbtide.ports import (
    CloudProvider,
    InsufficientCapacity,
    InterruptionSource,
    ProviderContext,
    ProviderError,
    ProviderUnavailable,
)
from ebbtide.reconciler import Reconciler
from ebbtide.settings import Settings

__all__ = [
    "CloudProvider",
    "Command",
    "CustomMethod",
    "Disruption",
    "InputError",
    "Instance",
    "InsufficientCapacity",
    "Interruption",
    "InterruptionSource",
    "LaunchRequest",
    "NodeView",
    "Offering",
    "ProviderContext",
    "ProviderError",
    "ProviderUnavailable",
    "Quota",
    "Reason",
    "Reconciler",
    "Settings",
    "Statistics",
    "Taint",
    "Veto",
]
