import itertools
import subprocess

import pytest

from ebbtide_adapters.files import write_catalog
from ebbtide_adapters.testing import catalog, flatten
from tests.support.chart import POOL_CRD
from tests.support.daemon import CLI, Daemon


@pytest.fixture
def load(plane):
    """Fills the cluster, and starts its scheduler and controllers."""

    def load(*manifests):
        plane.install_crds([POOL_CRD])
        plane.load(flatten(*manifests))
        plane.start_controllers()

    return load


@pytest.fixture
def run(plane, tmp_path):
    """Starts `ebbtide run`. Keywords are delays of the fake provider: a long one holds a command at that step."""
    prices, numbers = tmp_path / "catalog.csv", itertools.count()
    with prices.open("w") as stream:
        write_catalog(catalog("medium"), stream)

    def run(*flags, **delays):
        delays = {"boot": "0s", "pod_start": "0s", **delays}
        options = [f"--provider-option={name.replace('_', '-')}={value}" for name, value in delays.items()]
        usual = ["--provider=fake", f"--catalog={prices}", "--validation-period=0s", "--listen=127.0.0.1:0"]
        return Daemon(plane, [*CLI, "run", *usual, *options, *flags], name=f"daemon-{next(numbers)}")

    return run


@pytest.fixture
def ebbtide(plane):
    """Runs a command that must succeed, and returns its output."""

    def ebbtide(*arguments):
        done = subprocess.run([*CLI, *arguments, f"--kubeconfig={plane.kubeconfig}"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return ebbtide
