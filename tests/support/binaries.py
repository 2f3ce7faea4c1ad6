"""Finds the Kubernetes programs that tests run, installing them from conda-forge on first use."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

_PREFIX = Path.home() / ".cache" / "kube-plane"
_PACKAGES = {
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kubectl": "kubernetes-client=1.34",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kube-scheduler": "kubernetes-server=1.34",
}


def binary(name):
    """The program's path. Without it the test is skipped, except in CI, where a skip would hide a broken set-up."""
    chosen = os.environ.get("KUBE_BIN")
    path = Path(chosen or _PREFIX / "bin") / name
    if not chosen and shutil.which("micromamba"):
        _install_missing()
    if not path.exists():
        advice = f"{path} is missing: put micromamba on PATH, or set KUBE_BIN to a folder with {', '.join(_PACKAGES)}"
        if os.environ.get("CI") == "true":
            pytest.fail(advice, pytrace=False)
        pytest.skip(advice)
    return path


def _install_missing():
    _PREFIX.parent.mkdir(parents=True, exist_ok=True)
    with _PREFIX.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers must not see half an installation
        missing = {package for name, package in _PACKAGES.items() if not (_PREFIX / "bin" / name).exists()}
        if missing:
            verb = "install" if (_PREFIX / "conda-meta").exists() else "create"
            source = ["--override-channels", "--channel", "conda-forge"]
            subprocess.run(["micromamba", verb, "--quiet", "--yes", "--prefix", _PREFIX, *source, *missing], check=True)
