"""Every state that the real control plane's objects passed through, which polling would miss."""

import json


class History:
    """Begins when it is made. The API server remembers at least the last hundred changes, until it restarts."""

    def __init__(self, plane, kind):
        self._plane, self._kind = plane, kind
        self._first = plane.list(kind)
        self._since = plane.version(kind)

    def states(self):
        """The list of objects at the beginning, and after each change until now."""
        present = _versions(self._plane.list(self._kind))
        objects = {found["metadata"]["uid"]: found for found in self._first}
        states = [self._first]
        with self._plane.watch(self._kind, self._since) as reply:
            changes = map(json.loads, reply.iter_lines())
            while _versions(states[-1]) != present:
                change = next(changes)
                assert change["type"] != "ERROR", change
                uid = change["object"]["metadata"]["uid"]
                objects[uid] = change["object"]
                if change["type"] == "DELETED":
                    del objects[uid]
                states.append(list(objects.values()))
        return states


def _versions(objects):
    return {found["metadata"]["resourceVersion"] for found in objects}
