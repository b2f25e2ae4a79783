"""The commands that stay up: a synchronizer, the admin service and a reference learner."""

import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from farflung.schema.errors import UsageError
from farflung_services.cli.options import DataOption, LogJsonOption, RedisOption, StoreOption, UnusedRedis, whole_option
from farflung_services.cli.output import say, start_logging

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
ADMIN_PORT = 8470


def sync(
    store: StoreOption = None,
    redis: RedisOption = None,
    name: Annotated[str | None, typer.Option(help="Its name in the status. Default: generated.")] = None,
    max_fragments: Annotated[int | None, whole_option("The most fragments to hold in memory.", 1)] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep up with the fragments that it would inherit, to take over at once.")
    ] = False,
    cores: Annotated[int | None, whole_option("Cores to share each round over. Default: all.", 1, 4096)] = None,
    memory_gb: Annotated[
        int | None, whole_option("Memory to stay within, by spilling to TMPDIR. Default: the machine's.", 1)
    ] = None,
    linger: Annotated[bool, typer.Option("--linger", help="Stay up after the run has finished.")] = False,
    health_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz and /readyz.")] = None,
    health_host: Annotated[str, typer.Option(help="The address of the health probes.")] = LOOPBACK,
    log_json: LogJsonOption = False,
) -> None:
    """Run a synchronizer until the run ends. Start more for standby and sharding."""
    from farflung.ledger.connecting import connect

    start_logging(log_json)
    ledger, channel = connect(store, redis)  # so that a wrong address is reported before torch loads
    from farflung_services.synchronizer.service import Synchronizer

    synchronizer = Synchronizer(
        ledger,
        channel,
        name=name,
        max_fragments=max_fragments,
        cores=cores,
        follow=follow,
        memory_bytes=memory_gb and memory_gb * 1e9,
    )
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
    tls_certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS, with this PEM file.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key. Default: in the same file.")] = None,
    notify: Annotated[
        str | None, typer.Option(metavar="URL", help="A webhook, for warnings and the end. Default: $FARFLUNG_NOTIFY.")
    ] = None,
    log_json: LogJsonOption = False,
) -> None:
    """Serve the dashboard, the admin API and Prometheus metrics."""
    from farflung_services.admin.access import AccessTokens
    from farflung_services.admin.api import create_app
    from farflung_services.admin.notifier import notifying
    from farflung_services.admin.server import Server
    from farflung_services.status.observer import Observer

    start_logging(log_json)
    tokens = AccessTokens.from_environment(host)
    if tls_key and not tls_certificate:
        raise UsageError("--tls-key needs --tls-certificate too")
    tls = (tls_certificate, tls_key or tls_certificate) if tls_certificate else None
    with closing(Observer.open(store, redis)) as observer, notifying(observer, notify):
        server = Server(create_app(observer, tokens), host, port, tls)
        if problem := observer.listen().problem:
            log.warning("%s. Serving what the store holds until it is back", problem)
        log.info("serving run %s at %s", observer.ledger.manifest.run, server.url)
        if tokens.generated:
            say(f"Dashboard: {tokens.address(server.url)}\nFARFLUNG_ADMIN_TOKEN={tokens.admin}")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on once it has drained
        gc.freeze()  # a full collection would walk every imported module, and hold up a request for 50 ms
        server.run()


RecipeOption = Annotated[str, typer.Option(metavar="NAME", help="The reference model.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cpu or cuda:0. Default: the best one.")]
ThreadsOption = Annotated[int | None, whole_option("CPU threads. Default: torch's.", 1, 4096)]


def _load_torch(threads: int | None) -> None:
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)  # unlike set_num_threads, this also holds in new threads
    import torch

    if threads:
        torch.set_num_threads(threads)


def train(
    recipe: RecipeOption = "gpt",
    data: DataOption = None,
    store: StoreOption = None,
    redis: RedisOption = None,
    name: Annotated[str | None, typer.Option(help="Stable across restarts. Default: $FARFLUNG_LEARNER.")] = None,
    region: Annotated[str, typer.Option(help="A label for the status.")] = "",
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    log_json: LogJsonOption = False,
) -> None:
    """Run a reference learner until the run ends."""
    from farflung.ledger.connecting import connect

    start_logging(log_json)
    connect(store, redis)[1].bus.close()  # so that a wrong address is reported before torch loads
    _load_torch(threads)
    from farflung_services.recipes.catalog import load_recipe
    from farflung_services.recipes.training import train as learn

    learn(load_recipe(recipe, data), store=store, redis=redis, name=name, region=region, device=device)


def evaluate(
    recipe: RecipeOption = "gpt",
    data: DataOption = None,
    store: StoreOption = None,
    redis: UnusedRedis = None,
    every_tokens: Annotated[int | None, whole_option("Default: every few seconds.", 1)] = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    log_json: LogJsonOption = False,
) -> None:
    """Put the global model's held-out loss on the run's curves, until the run ends."""
    start_logging(log_json)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _load_torch(threads)
    from farflung_services.recipes.catalog import load_recipe
    from farflung_services.recipes.evaluation import evaluate as follow

    follow(load_recipe(recipe, data), store=store, every_tokens=every_tokens, device=device)
