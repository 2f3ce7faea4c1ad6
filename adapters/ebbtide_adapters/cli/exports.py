"""snapshot and catalog: the two files that the offline commands read."""

import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

import anyio
import click

from ebbtide.model.errors import InputError
from ebbtide.model.offering import Offering
from ebbtide.ports import Cluster
from ebbtide.settings import Settings
from ebbtide_adapters.cli import json_output, options
from ebbtide_adapters.cli.completeness import marked_whole
from ebbtide_adapters.cli.connection import Kubeconfig, list_state
from ebbtide_adapters.cli.logs import logging_to_stderr
from ebbtide_adapters.cli.provider_options import ProviderChoice, provider_options
from ebbtide_adapters.files import read_catalog, redact, write_catalog


@click.command()
@options.kubeconfig_options
@options.namespace_setting
def snapshot(kubeconfig: Kubeconfig, settings: Settings) -> None:
    """Dump what plan needs, without commands or environment values."""
    objects = kubeconfig.call(lambda cluster: list_state(cluster, settings.namespace))
    now = time.time()
    json_output.write_list([marked_whole(redact(manifest), now) for manifest in objects], sys.stdout.buffer)


@click.command()
@provider_options
@options.catalog_option
@options.kubeconfig_options
def catalog(choice: ProviderChoice, catalog: str | None, kubeconfig: Kubeconfig) -> None:
    """Write a provider's offerings as CSV, for --catalog."""
    overrides = read_catalog(catalog) if catalog else []

    async def ask() -> Sequence[Offering]:
        async with AsyncExitStack() as stack:
            cluster = await _connect_if_configured(stack, kubeconfig)
            provider = await stack.enter_async_context(choice.open(overrides, cluster, read_only=True))
            return await provider.offerings()

    with logging_to_stderr("plain", "warning"):
        write_catalog(anyio.run(ask), sys.stdout)
    sys.stdout.flush()


async def _connect_if_configured(stack: AsyncExitStack, kubeconfig: Kubeconfig) -> Cluster | None:
    """Some providers list their offerings without a cluster, and the others say that they need one."""
    try:
        return await stack.enter_async_context(kubeconfig.connect())
    except InputError:
        if kubeconfig.kubeconfig or kubeconfig.context:
            raise
        return None
