import sys
import textwrap

import pytest

from ebbtide.model.errors import InputError
from ebbtide.ports import ProviderContext
from ebbtide_adapters.providers import load_provider, provider_names

pytestmark = pytest.mark.anyio

WORKING = """
    import contextlib, unittest.mock
    from ebbtide_adapters.providers import read_options

    @contextlib.asynccontextmanager
    async def open_provider(context):
        provider = unittest.mock.Mock(**read_options(context.options, {"boot-time": float}), closed=False)
        try:
            yield provider
        finally:
            provider.closed = True
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package that offers the provider `acme`."""

    def install(source, package="acme_cloud", metadata=""):
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n{metadata}")
        (info / "entry_points.txt").write_text(f"[ebbtide.providers]\nacme = {package}:open_provider\n")
        (tmp_path / f"{package}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme_cloud", None)


async def refusal(name="acme", **options):
    with pytest.raises(InputError) as caught:
        async with load_provider(name, ProviderContext(options)):
            pass
    [line] = str(caught.value).splitlines()
    return line


async def test_an_installed_provider_is_opened_with_its_options_and_closed(install):
    install(WORKING)

    async with load_provider("acme", ProviderContext({"boot-time": "2.5"})) as provider:
        assert (provider.boot_time, provider.closed) == (2.5, False)

    assert provider.closed
    assert {"acme", "aws", "clusterapi", "fake"} <= set(provider_names())


async def test_an_unknown_name_gets_a_suggestion_and_the_installed_ones():
    line = await refusal("cluster-api")

    assert line.startswith("provider cluster-api: is unknown (did you mean clusterapi?); the installed providers are ")
    assert "aws, clusterapi, fake" in line


@pytest.mark.parametrize(
    ("source", "metadata", "advice"),
    [
        ("import acme_sdk", "Provides-Extra: acme\n", "acme_sdk; install it with: pip install 'acme_cloud[acme]'"),
        ("import acme_sdk", "", "needs the module acme_sdk; reinstall acme_cloud with its dependencies"),
        ("", "", "cannot be loaded from acme_cloud:open_provider"),
        ("def open_provider(context): return object()", "", "must return an async context manager"),
        ("from contextlib import nullcontext as open_provider", "", "lacks the methods offerings, instances, launch"),
    ],
)
async def test_a_broken_installation_is_one_line_of_advice(source, metadata, advice, install):
    install(source, metadata=metadata)

    line = await refusal()

    assert line.startswith("provider acme: ")
    assert advice in line


async def test_a_name_that_two_packages_claim_is_refused(install):
    install(WORKING)
    install(WORKING, package="acme_fork")

    assert "claimed by acme_cloud:open_provider and acme_fork:open_provider" in await refusal()


async def test_a_wrong_option_names_the_provider_and_the_option(install):
    install(WORKING)

    assert await refusal(boottime="1") == (
        "provider acme: option boottime: is unknown (did you mean boot-time?); the options are boot-time"
    )
    assert (await refusal(**{"boot-time": "soon"})).startswith("provider acme: option boot-time: could not convert")


async def test_the_callers_own_error_is_not_blamed_on_the_provider(install):
    install(WORKING)

    with pytest.raises(InputError, match=r"^bad pool$"):
        async with load_provider("acme", ProviderContext()):
            raise InputError("bad pool")
