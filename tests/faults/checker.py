"""Judges a run by what the cluster and the provider saw. It shares no code with the Reconciler's decisions."""

import json
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from ebbtide.model import kinds
from tests.faults.scenario import CONTROL_PLANE, PROTECTED, RATE_WINDOW

LONGEST_WATCH_DELAY = 3.0
SLOW_CALL = 4.0
USER_TAINT = "example.com/maintenance"

_UNKNOWABLE = LONGEST_WATCH_DELAY + 0.5
"""The Reconciler is not held to a change that came this shortly before it sent a call."""
_LONGEST_WRITE = 200.0
"""Outages can put this much time between the admission of a command and its taint."""
_LEAVING, _RECORD, _HANDOVER = "ebbtide.dev/disrupted", "ebbtide.dev/command", "ebbtide.dev/handover"
_NO_TRAFFIC = "node.kubernetes.io/exclude-from-external-load-balancers"
_BUDGETED = ("Empty", "Drifted", "Expired", "Underutilized")


class Violation(NamedTuple):
    rule: str
    time: float
    detail: str


def annotations(manifest):
    return manifest["metadata"].get("annotations") or {}


def labels(manifest):
    return manifest["metadata"].get("labels") or {}


def taint_keys(node):
    return {taint["key"] for taint in node["spec"].get("taints") or ()}


def is_active(pod):
    return pod is not None and not pod["metadata"].get("deletionTimestamp")


def is_ready(manifest):
    return is_active(manifest) and _condition(manifest, "Ready").get("status") == "True"


def users_marks(node):
    return bool(node["spec"].get("unschedulable")), USER_TAINT in taint_keys(node)


def _condition(manifest, name):
    return next((entry for entry in manifest["status"].get("conditions") or () if entry["type"] == name), {})


def _record(node):
    return json.loads(annotations(node).get(_RECORD, "{}"))


def _is_daemon(pod):
    return any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences") or ())


def _is_ours(node):
    return "ebbtide.dev/nodepool" in labels(node) and CONTROL_PLANE not in labels(node)


class Checker:
    def __init__(self, world, scenario):
        self.violations = []
        self.doomed = set()
        """Nodes that the cloud has said it will take."""
        self.wishes = {}
        """By node, the `users_marks` that its user last asked for."""
        self.upset_at = -math.inf
        """When a user last did something that can take a successor away."""
        self.pause_hidden_until = -math.inf
        """The watch that would show a pause is cut. That holds every drain but those of doomed nodes."""
        self._world, self._scenario = world, scenario
        self._sent = {}
        self._since = {}
        """When each lasting fact, such as ("protected", uid), came to hold."""
        self._displaced = Counter()
        self._scalings = defaultdict(list)
        self._awaited = defaultdict(list)
        self._successors = {}
        self._starts = []
        self._most_nodes = len(world.nodes)
        self._recorded_tokens, self._spent_tokens, self._tokens = set(), set(), {}
        self._pending_at = -math.inf
        world.cluster.on_change(kinds.POD, self._pod_changed)
        world.cluster.on_change(kinds.NODE, self._node_changed)
        world.cluster.on_change(kinds.CONFIG_MAP, self._control_changed)
        for kind in (kinds.DEPLOYMENT, kinds.STATEFUL_SET):
            world.cluster.on_change(kind, self._controller_changed)

    @property
    def _now(self):
        return self._world.timeline.now

    def report(self, rule, detail):
        self.violations.append(Violation(rule, round(self._now, 3), detail))

    def saw(self, call):
        """A call of the Reconciler's is on its way to the cluster or the provider."""
        if call.kind == "Pod" and call.verb in ("evict", "delete"):
            if pod := self._world.pods.get(f"default/{call.name}"):
                self._sent[call.verb, pod["metadata"]["uid"]] = self._now
        elif call.verb == "launch":
            self._check_launch(call.name)

    def _track(self, fact, holds):
        if holds:
            self._since.setdefault(fact, self._now)
        else:
            self._since.pop(fact, None)

    def _control_changed(self, _, old, new):
        data = (new or {}).get("data") or {}
        self._track("paused", "paused" in data or "paused.default" in data)

    def _controller_changed(self, key, old, new):
        app, before, after = new["metadata"]["name"], old["spec"]["replicas"], new["spec"]["replicas"]
        if before != after:
            self._scalings[app].append((self._now, before))
            # Unready successors are among the first that a smaller workload does without.
            self._displaced[app] = max(0, self._displaced[app] - max(0, before - after))

    def _replicas(self, app, since=math.inf):
        """Every size that the workload has had since then, the present one last."""
        kind = kinds.STATEFUL_SET if app.stateful else kinds.DEPLOYMENT
        present = self._world.cluster.objects(kind)[f"default/{app.name}"]["spec"]["replicas"]
        return [*(size for until, size in self._scalings[app.name] if until >= since), present]

    def _serving(self, app):
        return sum(is_ready(pod) for pod in self._world.pods.values() if labels(pod).get("app") == app.name)

    def _pod_changed(self, key, old, new):
        pod = new or old
        if _is_daemon(pod):
            return
        uid, app = pod["metadata"]["uid"], self._scenario.apps.get(labels(pod).get("app"))
        if is_active(old) and new and not is_active(new):
            evicted = _condition(new, "DisruptionTarget").get("reason") == "EvictionByEvictionAPI"
            sent = self._sent.get(("evict" if evicted else "delete", uid))
            if evicted and (sent is None or not pod["spec"].get("nodeName")):
                self.report("protected", f"{key} was evicted in place of a namesake")
            elif pod["spec"].get("nodeName") and sent is not None and self._now - sent <= self._world.client.timeout:
                self._check_removal(old, new, app, known_before=sent - _UNKNOWABLE)
        self._track(("protected", uid), new and PROTECTED in annotations(new))
        if is_ready(new) and not is_ready(old):
            self._since["ready", uid] = self._now
        if not pod["spec"].get("nodeName") or (old and not old["spec"].get("nodeName")):
            self._pending_at = self._now
        if app and old is None and self._awaited[app.name]:
            home, name, when = self._awaited[app.name].pop()
            if key == name or when == self._now:
                self._successors[uid] = home
        if app and is_ready(new) and not is_ready(old):
            self._displaced[app.name] = max(0, self._displaced[app.name] - 1)

    def _is_forced(self, pod, grace):
        """Whether time is up: the cloud is taking the node, or the pool's terminationGracePeriod is running out."""
        home, limit = pod["spec"]["nodeName"], self._scenario.hard_limit
        if home in self.doomed:
            return True
        reason = _record(self._world.nodes[home]).get("reason")
        began = self._since.get(("tainted", home), math.inf)
        due = began - SLOW_CALL + (limit or math.inf) - grace - 2  # the limit runs from when the taint was sent
        return reason not in ("Empty", "Underutilized") and self._now >= due

    def _check_removal(self, pod, stopping, app, known_before):
        name, uid, home = pod["metadata"]["name"], pod["metadata"]["uid"], pod["spec"]["nodeName"]

        def known(fact):
            return self._since.get(fact, math.inf) < known_before

        if home not in self._world.nodes:  # the pods of a lost node are collected, whatever was asked for them
            return
        if known("paused") and not (home in self.doomed and known_before < self.pause_hidden_until):
            self.report("pause", f"{name} was removed during a pause")
        if not stopping["metadata"]["deletionGracePeriodSeconds"]:
            self.report("grace", f"{name} was given no time to stop")
        if (
            _LEAVING not in taint_keys(self._world.nodes[home])
            and self._since.get(("untainted", home), 0) < known_before
        ):
            self.report("untainted", f"{name} was removed from {home}, which is not leaving")
        if app:
            self._awaited[app.name].append((home, f"default/{name}", self._now))
        if self._is_forced(pod, pod["spec"]["terminationGracePeriodSeconds"]):
            return
        if app is None or known(("protected", uid)):
            self.report("protected", f"{name} was removed")
        elif is_ready(pod):
            self._check_availability(app, name, known_before, self._since.get(("ready", uid), -math.inf) < known_before)

    def _check_availability(self, app, name, known_before, was_known_ready):
        serving, sizes = self._serving(app), self._replicas(app, known_before)
        if app.budget:
            needed = app.budget.get("min_available") or min(sizes) - app.budget["max_unavailable"]
            if serving < needed:
                self.report("pdb", f"without {name}, {serving} pods are Ready and {needed} are needed")
        elif was_known_ready:
            down = self._displaced[app.name] = max(0, min(self._displaced[app.name] + 1, sizes[-1] - serving))
            if down > max(1, max(sizes) // 4):
                self.report("rail", f"with {name}, {down} of {sizes[-1]} pods are displaced")
        if app.surge and sizes == [1] and was_known_ready and not serving and self.upset_at < known_before:
            self.report("single-replica", f"{name} was removed before a successor was Ready")

    def _check_launch(self, token):
        waiting = any(not pod["spec"].get("nodeName") for pod in self._world.pods.values())
        if token not in self._recorded_tokens and not waiting and self._now > self._pending_at + _LONGEST_WRITE:
            self.report("second-launch", f"no node's record names {token}, and no pod is waiting")
        self._recorded_tokens.add(token)

    def _node_changed(self, name, old, new):
        if new is None:
            self._check_termination(name, old)
            return
        self._most_nodes = max(self._most_nodes, len(self._world.nodes))
        if old is None:
            token = self._tokens[name] = annotations(new)["fake.ebbtide.dev/token"]
            if token in self._spent_tokens:
                self.report("second-launch", f"{token} gave a second machine after its first had gone")
            return
        record, leaving = _record(new), _LEAVING in taint_keys(new)
        self._recorded_tokens.update(replacement["token"] for replacement in record.get("replacements", ()))
        if users_marks(new) not in (users_marks(old), self.wishes.get(name)):
            self.report("users-marks", f"the cordon or a user's taint on {name} was changed")
        if not _is_ours(new) and any(key.startswith("ebbtide.dev/") for key in taint_keys(new)):
            self.report("owner", f"{name} was tainted")
        self._track(("tainted", name), leaving)
        if leaving != (_LEAVING in taint_keys(old)):
            self._since["untainted", name] = self._now
            if leaving and record:
                self._check_start(name, old, record["reason"])
            self._successors = {uid: home for uid, home in self._successors.items() if home != name}
        if record.get("phase") == "terminating" != _record(old).get("phase") and name not in self.doomed:
            self._check_placed(name)

    def _check_start(self, name, before, reason):
        if before["spec"].get("unschedulable"):
            self.report("owner", f"{name} was tainted although someone had cordoned it")
        if reason not in _BUDGETED:
            return
        self._starts.append(self._now)
        leaving = [_record(node).get("reason") for node in self._world.nodes.values() if _LEAVING in taint_keys(node)]
        for budget in self._scenario.budgets:
            size, reasons = budget["nodes"], budget.get("reasons", _BUDGETED)
            allowed = math.ceil(int(size[:-1]) * self._most_nodes / 100) if size.endswith("%") else int(size)
            if "per" in budget:
                used = sum(at > self._now - RATE_WINDOW + _LONGEST_WRITE for at in self._starts)
            else:
                used = sum(why in reasons for why in leaving)
            if reason in reasons and used > allowed:
                self.report("budget", f"with {name}, {used} nodes draw on {budget}")

    def _check_placed(self, name):
        for key, pod in self._world.pods.items():
            if self._successors.get(pod["metadata"]["uid"]) == name and not pod["spec"].get("nodeName"):
                self.report("stranded", f"{name} is being terminated, and its pod's successor {key} has no node")

    def _check_termination(self, name, node):
        if name in self._tokens:
            self._spent_tokens.add(self._tokens[name])
        if name in self.doomed:
            return
        if not _is_ours(node) or (_LEAVING not in taint_keys(node) and is_ready(node)):
            self.report("owner", f"{name} was terminated without being ours and tainted")
        for event in self._world.timeline.find("killed", node=name):
            self.report("killed", f"{event['pod']} died with {name}")

    def unfinished(self):
        """What must not remain once the faults have stopped, as pairs of rule and detail."""
        pods, instances = self._world.pods, self._world.nodes
        occupied = {pod["spec"].get("nodeName") for pod in pods.values() if not _is_daemon(pod)}
        for name, node in instances.items():
            if _LEAVING in taint_keys(node) or _RECORD in annotations(node) or _NO_TRAFFIC in labels(node):
                yield "leftover", f"{name} is still marked as leaving"
            elif name not in occupied and _is_ours(node) and not node["spec"].get("unschedulable"):
                yield "leak", f"{name} is empty and still there"
        for key, pod in pods.items():
            if _HANDOVER in annotations(pod):
                yield "leftover", f"{key} is still detached"
            if self._scenario.settings.scale_up and not pod["spec"].get("nodeName") and not _is_daemon(pod):
                yield "stranded", f"{key} is still Pending"
