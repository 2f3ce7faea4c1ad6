"""Metrics and health checks of a Reconciler, served on a port of their own or by a host's web framework."""

from ebbtide_adapters.http.monitor import Answer, Monitor
from ebbtide_adapters.http.server import serve

__all__ = ["Answer", "Monitor", "serve"]
