import subprocess
import sys

import pytest

pytest_plugins = ["pytester"]

SUITE = """
import asyncio

import anyio
import pytest

from ebbtide_adapters.fake import VirtualLoop
from ebbtide_adapters.testing import node, pod


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def filled(world):
    world.add(node("a"), pod("p"))
    return world


@pytest.mark.ebbtide
async def test_a_fixture_fills_the_world(filled):
    await anyio.sleep(86400)
    assert filled.pods["default/p"]["spec"]["nodeName"] == "a"


@pytest.mark.ebbtide(start=1000)
class TestClass:
    @pytest.mark.ebbtide(boot=1)
    @pytest.mark.anyio
    async def test_options_add_up_and_another_plugins_marker_does_no_harm(self, world):
        await world.advance(86400)
        assert (world.clock.now(), world.provider.boot) == (87400, 1)


@pytest.mark.{other}
async def test_others_keep_their_loop():
    assert not isinstance(asyncio.get_running_loop(), VirtualLoop)


@pytest.mark.ebbtide
async def test_that_fails(world):
    assert list(world.nodes) == ["missing"]


@pytest.mark.ebbtide
async def test_that_skips(world):
    pytest.skip()


def test_without_the_marker(world):
    pass
"""


@pytest.mark.parametrize(
    ("other", "flags"),
    [
        ("asyncio", ["-o", "asyncio_mode=strict"]),
        ("asyncio", ["-o", "asyncio_mode=auto"]),
        ("anyio", ["-p", "no:asyncio", "-o", "anyio_mode=auto"]),
    ],
)
def test_the_plugin_runs_marked_tests_beside_other_async_plugins(pytester, other, flags):
    pytester.makepyfile(SUITE.format(other=other))
    result = pytester.runpytest_subprocess("--strict-markers", *flags, timeout=120)
    result.assert_outcomes(passed=3, failed=1, skipped=1, errors=1)
    result.stdout.fnmatch_lines(["*needs an async test that is marked*", "E * assert [[][]] == [[]'missing'[]]"])
    result.stdout.no_fnmatch_line("*ExceptionGroup*")


def test_loading_the_plugin_loads_nothing_of_the_core():
    code = "import sys, ebbtide_adapters.testing.plugin; sys.exit('ebbtide' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
