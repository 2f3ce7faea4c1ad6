"""A program that runs Ebbtide against the real control plane, as a process of its own."""

import json
import re
import signal
import sys

import httpx

from tests.support.waiting import wait_until

CLI = (sys.executable, "-m", "ebbtide_adapters.cli")


class Daemon:
    def __init__(self, plane, command, *, name="daemon", env=None):
        self._plane, self._name = plane, name
        environment = {"KUBECONFIG": str(plane.kubeconfig), **(env or {})}
        self._process = plane.spawn(list(map(str, command)), name=name, env=environment)

    def log(self):
        return self._plane.log(self._name)

    def entries(self):
        """Of a log in JSON."""
        return [json.loads(line) for line in self.log().splitlines(keepends=True) if line.endswith("\n")]

    def logged(self, matches):
        return self.wait_until(lambda: next(filter(matches, self.entries()), None))

    def get(self, path):
        return self.request("GET", path)

    def request(self, method, path):
        """Asks the loopback port that the log names."""
        port = self.wait_until(lambda: re.search(r" on (?:http://)?127\.0\.0\.1:(\d+)", self.log()))[1]
        # Plain HTTP needs no certificates, and loading them would cost far more than the request.
        return httpx.request(method, f"http://127.0.0.1:{port}{path}", timeout=30, trust_env=False, verify=False)

    def wait_until(self, condition):
        """Fails, showing the log, also as soon as the process ends."""

        def while_running():
            assert self._process.poll() is None
            return condition()

        try:
            return wait_until(while_running, timeout=180)
        except AssertionError as error:
            error.add_note(self.log()[-5000:])
            raise

    def stop(self, how=signal.SIGTERM):
        """Its exit status. Raises if it takes as long as Kubernetes would give it."""
        self._process.send_signal(how)
        return self._process.wait(30)
