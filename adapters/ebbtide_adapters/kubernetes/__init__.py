"""The Cluster port on a real API server. Importing this takes about a second, so offline commands do not."""

from ebbtide_adapters.kubernetes.cluster import KubernetesCluster
from ebbtide_adapters.kubernetes.connection import connect
from ebbtide_adapters.kubernetes.timing import Timing

__all__ = ["KubernetesCluster", "Timing", "connect"]
