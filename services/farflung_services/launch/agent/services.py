"""Keeping a run's Redis, synchronizers and admin service running, until its end has a checkpoint."""

import math
import os
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

from farflung.ledger.buses.address import ADVERTISED, public_url, read_address
from farflung.protocol.liveness import is_live
from farflung.schema.errors import FarflungError, UsageError
from farflung_services.launch import credentials
from farflung_services.launch.agent.check import examine
from farflung_services.launch.agent.cloud import own_address
from farflung_services.launch.agent.context import STOPPED, JobContext
from farflung_services.launch.agent.monitor import RunMonitor
from farflung_services.launch.spec import LEAVE_S, LOOPBACK, JobSpec, Report, host_line
from farflung_services.launch.stage import Stage
from farflung_services.local.supervisor import FARFLUNG, START_S, Child

LOOK_EVERY_S, STOP_S = 5.0, 15.0


def _redis_command(spec: JobSpec, folder: Path) -> list[str]:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise UsageError("redis-server is not on PATH; install version 7 or later with TLS, or give the fleet a redis")
    (folder / "users.acl").write_text(credentials.redis_users(dict(os.environ)))
    options = {
        "bind": spec.bind,
        "port": 0,
        "tls-port": spec.redis_port,
        "tls-auth-clients": "no",
        "tls-cert-file": folder / "certificate.pem",
        "tls-key-file": folder / "key.pem",
        "aclfile": folder / "users.acl",
        "dir": folder,
        "save": "",
        "set-proc-title": "no",  # which would overwrite the environment by which its job is found
    }
    return [program, *(word for key, value in options.items() for word in (f"--{key}", str(value)))]


def serve(context: JobContext) -> Report:
    spec, services = context.spec, []
    url, host = os.environ.get("FARFLUNG_REDIS", ""), spec.host or own_address()
    private = {credentials.KEY, *map(credentials.password_of, credentials.USERS)}
    env = {name: value for name, value in os.environ.items() if name not in private}
    if spec.redis_port:
        url = credentials.redis_url(dict(os.environ), "service", f"{LOOPBACK}:{spec.redis_port}")
        env |= {"FARFLUNG_REDIS": url, ADVERTISED: f"{host}:{spec.redis_port}"}
    monitor = RunMonitor(context, url)
    with ExitStack() as exits:

        def start(name: str, *command: object, says_when_ready: str = "") -> None:
            child = Child(name, list(map(str, command)), env, lambda line: context.say(f"{name}: {line}"))
            services.append(child)
            exits.callback(child.stop, STOP_S)
            child.wait_until(lambda: context.signalled or says_when_ready in "".join(child.last_lines))

        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="farflung-")))
        for name, variable in (("certificate.pem", credentials.CERTIFICATE), ("key.pem", credentials.KEY)):
            (folder / name).write_text(unquote(os.environ.get(variable, "")))
        if spec.redis_port:
            start("redis", *_redis_command(spec, folder), says_when_ready="Ready to accept connections")
        verdict = examine(context, "service", url)
        if verdict.state != "passed":
            return verdict
        follow = ["--follow"] if spec.synchronizers > 1 or not spec.admin_port else []
        for number in range(1, spec.synchronizers + 1):
            start(f"sync-{number}", *FARFLUNG, "sync", "--linger", *follow)
        listening = ["--host", spec.admin_bind, "--port", spec.admin_port]
        if spec.admin_bind != LOOPBACK:
            listening += ["--tls-certificate", folder / "certificate.pem", "--tls-key", folder / "key.pem"]
        if spec.admin_port:
            start("admin", *FARFLUNG, "admin", *listening, says_when_ready="serving run")
        if spec.redis_port:
            _await_address(context, monitor, env[ADVERTISED])
        context.say(host_line(spec.ticket, host))
        context.report(Report("ready", verdict.detail))
        return _tend(context, monitor, services)


def _await_address(context: JobContext, monitor: RunMonitor, address: str) -> None:
    """A synchronizer puts it in the bucket, where the sites' checks will look."""
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline and context.rest(0.2):
        with suppress(FarflungError):
            if public_url(monitor.redis or "", address) == read_address(monitor.ledger):
                return


def _tend(context: JobContext, monitor: RunMonitor, services: list[Child]) -> Report:
    """A service is started again however often it ends, since the learners ride an outage out."""
    look_at, finished_at = 0.0, math.inf
    while context.rest(0.2):
        for service in services:
            if news := service.tend():
                context.say(f"farflung: {news}")
        now = time.monotonic()
        if now < look_at:
            continue
        look_at = now + LOOK_EVERY_S
        finished_at = min(finished_at, now) if monitor.stage() == Stage.FINISHED else math.inf
        if finished_at <= now and (now - finished_at > LEAVE_S or not _anyone_is_live(monitor)):
            return Report("finished", "the run has finished")
    return STOPPED


def _anyone_is_live(monitor: RunMonitor) -> bool:
    return any(is_live(beat, age_s, monitor.ledger.manifest.settings) for age_s, beat in monitor.heartbeats())
