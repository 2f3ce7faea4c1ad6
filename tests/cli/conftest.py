import gc
import json
import os
from typing import NamedTuple

import pytest

from ebbtide.model.units import format_time
from ebbtide_adapters.cli import main
from ebbtide_adapters.files import write_catalog
from ebbtide_adapters.testing import NOW, catalog, flatten


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _no_ambient_cluster_or_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("EBBTIDE_", "KUBERNETES_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    yield
    gc.unfreeze()


@pytest.fixture
def ebbtide(capsys):
    """Run the command in this process."""
    return lambda *words: Result(main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def catalog_file(tmp_path):
    with (tmp_path / "catalog.csv").open("w") as stream:
        write_catalog(catalog(), stream)
    return tmp_path / "catalog.csv"


@pytest.fixture
def dump(tmp_path):
    """Write manifests to a file, and return its path."""

    def write(*objects, name="cluster.json"):
        (tmp_path / name).write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": flatten(*objects)}))
        return tmp_path / name

    return write


@pytest.fixture
def inputs(dump, catalog_file):
    """The flags that give these manifests, the builders' catalog and their time."""
    return lambda *objects: ["-f", dump(*objects), "--catalog", catalog_file, "--now", format_time(NOW)]
