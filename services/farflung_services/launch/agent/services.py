"""Keeping a run's Redis, synchronizers and admin service running, until it has finished."""

import math
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from farflung.protocol.liveness import is_live
from farflung.schema.errors import FarflungError, UsageError
from farflung_services.launch import credentials
from farflung_services.launch.agent.check import PATIENCE_S, examine
from farflung_services.launch.agent.crashes import Crashes
from farflung_services.launch.agent.post import STOPPED, Post
from farflung_services.launch.agent.program import Program
from farflung_services.launch.agent.watch import Watch
from farflung_services.launch.jobs import LOOPBACK
from farflung_services.launch.orders import LEAVE_S, Orders, Report

FARFLUNG = (sys.executable, "-P", "-m", "farflung_services.cli")
LOOK_EVERY_S, STOP_S, START_S = 5.0, 15.0, 300.0


class Service:
    """It is started again however often it ends, since the learners ride an outage out."""

    def __init__(self, post: Post, name: str, command: list[str], env: dict[str, str]) -> None:
        self._post, self._name, self._crashes, self._due_at = post, name, Crashes(), math.inf
        self._start = partial(Program, post, command, env, f"{name}: ")
        self._program = self._start()

    def tend(self) -> None:
        if self._due_at == math.inf and self._program.status is not None:
            self.stop()
            self._due_at = time.monotonic() + self._crashes.note(self._program.age_s)
            self._post.say(f"farflung: {self._name} {self._program.ending}, and is started again")
        if time.monotonic() >= self._due_at:
            self._program, self._due_at = self._start(), math.inf

    def wait_until_it_says(self, words: str) -> None:
        program = self._program
        while not any(words in line for line in list(program.last_lines)) and self._post.rest(0.05):
            if program.status is not None or program.age_s > START_S:
                self.stop()
                raise FarflungError(f"{self._name} did not start: {' '.join(list(program.last_lines)[-2:])}")

    def stop(self) -> None:
        self._program.stop(STOP_S)


def _redis_command(orders: Orders, folder: Path) -> list[str]:
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise UsageError("redis-server is not on PATH; install version 7 or later with TLS, or give the fleet a redis")
    (folder / "users.acl").write_text(credentials.redis_users(dict(os.environ)))
    options = {
        "bind": orders.bind,
        "port": 0,
        "tls-port": orders.redis_port,
        "tls-auth-clients": "no",
        "tls-cert-file": folder / "certificate.pem",
        "tls-key-file": folder / "key.pem",
        "aclfile": folder / "users.acl",
        "dir": folder,
        "save": "",
        "set-proc-title": "no",  # which would overwrite the environment by which its job is found
    }
    return [program, *(word for key, value in options.items() for word in (f"--{key}", str(value)))]


def serve(post: Post) -> Report:
    orders, services = post.orders, []
    url = os.environ.get("FARFLUNG_REDIS", "")
    if orders.redis_port:
        url = credentials.redis_url(dict(os.environ), "service", f"{LOOPBACK}:{orders.redis_port}")
    env = {name: value for name, value in os.environ.items() if not name.endswith(("_PASSWORD", credentials.KEY))}
    watch = Watch(post, url)
    with ExitStack() as exits:

        def start(name: str, *command: object) -> Service:
            services.append(service := Service(post, name, list(map(str, command)), env | {"FARFLUNG_REDIS": url}))
            exits.callback(service.stop)
            return service

        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="farflung-")))
        for name, variable in (("certificate.pem", credentials.CERTIFICATE), ("key.pem", credentials.KEY)):
            (folder / name).write_text(unquote(os.environ[variable]))
        if orders.redis_port:
            start("redis", *_redis_command(orders, folder)).wait_until_it_says("Ready to accept connections")
        watch.wait_for_run(PATIENCE_S)
        if (verdict := examine(post, "service", url)).news == "failed":
            return STOPPED if post.signalled else verdict
        for number in range(1, orders.synchronizers + 1):
            start(f"sync-{number}", *FARFLUNG, "sync", "--linger", *["--follow"] * (orders.synchronizers > 1))
        tls = ["--tls-certificate", folder / "certificate.pem", "--tls-key", folder / "key.pem"]
        listening = ["--host", orders.bind, "--port", orders.admin_port, *tls * (orders.bind != LOOPBACK)]
        start("admin", *FARFLUNG, "admin", *listening).wait_until_it_says("serving run")
        post.report(Report("ready", verdict.detail))
        return _tend(post, watch, services)


def _tend(post: Post, watch: Watch, services: list[Service]) -> Report:
    look_at, finished_at = 0.0, math.inf
    while post.rest(0.2):
        for service in services:
            service.tend()
        if (now := time.monotonic()) >= look_at:
            look_at = now + LOOK_EVERY_S
            finished_at = min(finished_at, now) if watch.ended(finished=True) else math.inf
            if finished_at < now and (now - finished_at > LEAVE_S or not _anyone_is_live(watch)):
                return Report("finished", "the run has finished")
    return STOPPED


def _anyone_is_live(watch: Watch) -> bool:
    return any(is_live(beat, age_s, watch.ledger.manifest.settings) for age_s, beat in watch.heartbeats())
