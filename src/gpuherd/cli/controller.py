"""`gpuherd controller`."""

from typing import Any, get_args

import click

from gpuherd.cli import options
from gpuherd.controller.main import Options, run_controller
from gpuherd.kube.credentials import Credentials
from gpuherd.model.api import Mode
from gpuherd.support.tasks import run_until_stopped


@click.command()
@click.option(
    "-n",
    "--namespace",
    callback=options.namespace_name,
    help="Where the Lease is kept.  [default: the pod's or the context's]",
)
@click.option(
    "--gpu-device-plugins",
    type=click.Choice(get_args(Mode)),
    help="Serve each of Intel's GpuDevicePlugin objects as a pool of this mode.",
)
@options.observe_only
@options.health_address
@options.cluster
@options.log_level
def controller(namespace: str | None, kubeconfig: str | None, context: str | None, **flags: Any) -> None:
    """Give each node its pool's settings, and report on the pools.

    Any number may run; the one that holds the Lease writes.

    Example: gpuherd controller --namespace gpuherd
    """
    credentials = Credentials.find(kubeconfig, context)
    run_until_stopped(
        run_controller(Options(namespace or credentials.access.namespace, **flags), credentials)
    )
