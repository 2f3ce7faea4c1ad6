"""status, pause, resume, abort and cleanup. They go through the cluster alone, so they work with the daemon down."""

import time

import click

from ebbtide import operations
from ebbtide.ports import Cluster
from ebbtide.settings import Settings
from ebbtide_adapters.cli import json_output, options, parameters
from ebbtide_adapters.cli.connection import Kubeconfig
from ebbtide_adapters.cli.terminal import Page, printable
from ebbtide_adapters.cli.text_output import write_status

_pool_option = click.option("--pool", metavar="NAME", help="This NodePool alone.")


@click.command()
@options.kubeconfig_options
@options.namespace_setting
@options.output_option
def status(kubeconfig: Kubeconfig, settings: Settings, output: str) -> None:
    """Show the leader, what is paused and the running commands."""
    found = kubeconfig.call(lambda cluster: operations.status(cluster, settings.namespace))
    if output == "json":
        json_output.show(json_output.status_document(found))
    else:
        page = Page()
        write_status(page, found, time.time())
        page.show()


@click.command()
@_pool_option
@options.kubeconfig_options
@options.namespace_setting
def pause(pool: str | None, kubeconfig: Kubeconfig, settings: Settings) -> None:
    """Start no command, and stop the evictions of running ones."""
    kubeconfig.call(lambda cluster: operations.set_paused(cluster, settings.namespace, True, pool))
    click.echo(f"Paused {_scope(pool)} for the Ebbtide in namespace {printable(settings.namespace)}.")


@click.command()
@_pool_option
@options.kubeconfig_options
@options.namespace_setting
def resume(pool: str | None, kubeconfig: Kubeconfig, settings: Settings) -> None:
    """Undo a pause."""

    async def lift(cluster: Cluster) -> operations.Status:
        await operations.set_paused(cluster, settings.namespace, False, pool)
        return await operations.status(cluster, settings.namespace)

    remaining = kubeconfig.call(lift).paused
    click.echo(f"Lifted the pause on {_scope(pool)}.")
    for scope, why in sorted(remaining.items()):
        click.echo(printable(f"Still paused: {scope}: {why}"))


def _scope(pool: str | None) -> str:
    return "all pools" if pool is None else f"pool {printable(pool)}"


@click.command()
@click.argument("target", metavar="node/NAME", type=parameters.NODE_TARGET)
@options.kubeconfig_options
def abort(target: tuple[str, str], kubeconfig: Kubeconfig) -> None:
    """Undo the command that is removing a node."""
    for node in kubeconfig.call(lambda cluster: operations.abort(cluster, target[1], time.time())):
        click.echo(f"Gave back node/{printable(node)}.")


@click.command()
@options.kubeconfig_options
@options.namespace_setting
def cleanup(kubeconfig: Kubeconfig, settings: Settings) -> None:
    """Remove all that Ebbtide wrote, after uninstalling it."""
    lines = kubeconfig.call(lambda cluster: operations.cleanup(cluster, settings.namespace))
    click.echo("\n".join(map(printable, lines)) or "Nothing to clean up.")
