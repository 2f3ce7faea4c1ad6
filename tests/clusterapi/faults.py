from contextlib import asynccontextmanager

from ebbtide.ports import ClusterUnavailable


class FaultyCluster:
    """Passes calls to a real Cluster, with faults and hooks."""

    def __init__(self, cluster):
        self._cluster, self._down = cluster, False
        self.writes = 0
        self.lose_reply_to = None
        """The number of the write that takes effect, but whose reply is lost."""
        self.before_write = self.after_write = lambda: None

    @asynccontextmanager
    async def outage(self):
        self._down = True
        yield
        self._down = False

    def __getattr__(self, verb):
        async def call(*arguments, **options):
            if self._down:
                raise ClusterUnavailable("connection refused")
            if verb in ("get", "list"):
                return await getattr(self._cluster, verb)(*arguments, **options)
            self.before_write()
            reply = await getattr(self._cluster, verb)(*arguments, **options)
            self.writes += 1
            self.after_write()
            if self.writes == self.lose_reply_to:
                raise ClusterUnavailable("no reply")
            return reply

        return call
