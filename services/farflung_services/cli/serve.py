"""The commands that stay up: a synchronizer, the admin service and a reference learner."""

import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from farflung_services.cli.options import DataOption, LogJsonOption, RedisOption, StoreOption
from farflung_services.cli.output import say, start_logging
from farflung_services.cli.upkeep import open_ledger

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
ADMIN_PORT = 8470


def sync(
    store: StoreOption = None,
    redis: RedisOption = None,
    name: Annotated[str | None, typer.Option(help="Its name in the status. Default: generated.")] = None,
    max_fragments: Annotated[int | None, typer.Option(min=1, help="The most fragments to hold in memory.")] = None,
    linger: Annotated[bool, typer.Option("--linger", help="Stay up after the run has finished.")] = False,
    health_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz and /readyz.")] = None,
    health_host: Annotated[str, typer.Option(help="The address of the health probes.")] = LOOPBACK,
    log_json: LogJsonOption = False,
) -> None:
    """Run a synchronizer until the run ends. Start more for standby and sharding."""
    from farflung.ledger.channel import Channel
    from farflung.transport.urls import require_redis_url

    start_logging(log_json)
    ledger = open_ledger(store)
    channel = Channel.open(require_redis_url(redis), ledger.manifest.run)
    channel.leases()  # a wrong Redis is reported before torch loads
    from farflung_services.synchronizer.service import Synchronizer

    synchronizer = Synchronizer(ledger, channel, name=name, max_fragments=max_fragments)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: synchronizer.stop())
    with ExitStack() as stack:
        if health_port is not None:
            from farflung_services.admin.probes import probe_app
            from farflung_services.admin.server import Server

            probes = probe_app(synchronizer.alive, synchronizer.problem)
            server = stack.enter_context(Server(probes, health_host, health_port))
            log.info("health probes at %s/healthz and /readyz", server.url)
        synchronizer.run(linger=linger)


def admin(
    store: StoreOption = None,
    redis: RedisOption = None,
    host: Annotated[str, typer.Option(help="Anything but loopback needs $FARFLUNG_ADMIN_TOKEN.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = ADMIN_PORT,
    log_json: LogJsonOption = False,
) -> None:
    """Serve the dashboard, the admin API and Prometheus metrics."""
    from farflung_services.admin.access import Tokens
    from farflung_services.admin.api import create_app
    from farflung_services.admin.observer import Observer
    from farflung_services.admin.server import Server

    start_logging(log_json)
    tokens = Tokens.from_environment(host)
    with closing(Observer.open(store, redis)) as observer:
        server = Server(create_app(observer, tokens), host, port)
        if problem := observer.listen().problem:
            log.warning("%s. Serving what the store holds until it is back", problem)
        log.info("serving run %s at %s", observer.ledger.manifest.run, server.url)
        if tokens.generated:
            say(f"Dashboard: {tokens.address(server.url)}\nFARFLUNG_ADMIN_TOKEN={tokens.admin}")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on once it has drained
        gc.freeze()  # a full collection would walk every imported module, and hold up a request for 50 ms
        server.run()


def train(
    recipe: Annotated[str, typer.Option(metavar="NAME", help="The reference model.")] = "gpt",
    data: DataOption = None,
    store: StoreOption = None,
    redis: RedisOption = None,
    name: Annotated[str | None, typer.Option(help="Stable across restarts. Default: $FARFLUNG_LEARNER.")] = None,
    region: Annotated[str, typer.Option(help="A label for the status.")] = "",
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0. Default: the best one.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=4096, help="CPU threads. Default: torch's.")] = None,
    log_json: LogJsonOption = False,
) -> None:
    """Run a reference learner until the run ends."""
    start_logging(log_json)
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)  # unlike set_num_threads, this also holds in new threads
    open_ledger(store)
    import torch

    from farflung_services.recipes.catalog import load_recipe
    from farflung_services.recipes.training import train as learn

    if threads:
        torch.set_num_threads(threads)
    learn(load_recipe(recipe, data), store=store, redis=redis, name=name, region=region, device=device)
