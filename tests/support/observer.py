"""An Observer that keeps what a watch has told it."""

import contextlib

import anyio


class Recorder:
    def __init__(self):
        self.objects, self.calls, self.errors, self.current = {}, [], [], False
        self._unconfirmed = set()

    def listing(self):
        self.calls.append("listing")
        self.current, self._unconfirmed = False, set(self.objects)

    def changed(self, manifest):
        name = manifest["metadata"]["name"]
        self.calls.append(f"changed {name}")
        self.objects[name] = manifest
        self._unconfirmed.discard(name)

    def deleted(self, manifest):
        name = manifest["metadata"]["name"]
        self.calls.append(f"deleted {name}")
        del self.objects[name]

    def synced(self):
        self.calls.append("synced")
        for name in self._unconfirmed:
            del self.objects[name]
        self.current, self._unconfirmed = True, set()

    def stale(self, error):
        self.calls.append("stale")
        self.errors.append(error)
        self.current = False


@contextlib.asynccontextmanager
async def watching(cluster, kind, seen=None, **query):
    """Yields the Recorder of a watch that runs for the length of the block."""
    seen = seen or Recorder()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: cluster.watch(kind, seen, **query))
        yield seen
        tasks.cancel_scope.cancel()
