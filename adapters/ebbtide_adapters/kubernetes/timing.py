"""How patient the client is."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """All in seconds."""

    request: float = 30.0
    """Deadline of one call, or of one page of a list."""
    watch: float = 30.0
    """The server is asked to end each watch within this time, which is how a quiet one proves to be alive."""
    silence: float = 40.0
    """A watch that neither sends nor ends for this long is stale. It must be longer than `watch`."""
    max_backoff: float = 15.0
    """The longest pause before a failed watch is tried again."""
    rediscovery: float = 30.0
    """How often a kind that is not served is looked for."""
    credentials: float = 60.0
    """How often `connect` renews a kubeconfig's token."""
