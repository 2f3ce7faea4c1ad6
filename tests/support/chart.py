"""The Helm chart, rendered or installed as the release `ebbtide` in the namespace `ebbtide`."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.support.binaries import binary

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "ebbtide"
POOL_CRD = yaml.safe_load((CHART / "crds" / "nodepools.yaml").read_text())
RELEASE = "ebbtide"


class HelmError(Exception):
    pass


def render(**values):
    """The chart's objects by kind."""
    documents = yaml.safe_load_all(_helm(["template"], values, os.devnull))
    return {document["kind"]: document for document in documents if document}


def install(plane, **values):
    """Install or upgrade the release, and return what Helm printed."""
    return _helm(["upgrade", "--install", "--create-namespace"], values, plane.kubeconfig)


def _helm(command, values, kubeconfig):
    arguments = [binary("helm"), *command, RELEASE, CHART, f"--namespace={RELEASE}", "--values=-"]
    with tempfile.TemporaryDirectory() as home:
        environment = {"HOME": home, "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run(arguments, input=json.dumps(values), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout
