"""Runs every `ebbtide` command in the README's `sh` blocks, in order, against a cluster that holds the demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ebbtide_adapters.files import read_objects
from tests.support.chart import POOL_CRD
from tests.support.daemon import Daemon

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def commands():
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    return re.findall(r"^(?:\.venv/bin/)?ebbtide (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)


def test_the_readmes_commands_succeed(plane, tmp_path, monkeypatch):
    plane.install_crds([POOL_CRD])
    plane.load(read_objects([str(ROOT / "examples" / "demo" / "cluster.yaml")]).objects)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    assert commands()
    for arguments in commands():
        shell = ["sh", "-c", f'cd "$1" && exec "$0" {arguments}', Path(sys.executable).with_name("ebbtide"), tmp_path]
        if arguments.startswith("run "):
            daemon = Daemon(plane, shell)
            daemon.wait_until(lambda daemon=daemon: re.search(r"\bready\b", daemon.log()))
            assert daemon.stop() == 0, daemon.log()
        else:
            done = subprocess.run(shell, capture_output=True, text=True)
            assert done.returncode == 0, f"ebbtide {arguments}\n{done.stderr}"
