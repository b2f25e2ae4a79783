"""`farflung.join`."""

import logging
import math
import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from farflung.core import keys
from farflung.core.errors import JoinTimeoutError, UsageError
from farflung.core.wire import check_name, digest, pack
from farflung.learner import founding, restoring
from farflung.learner.body import Body
from farflung.learner.crew import Crew
from farflung.learner.engine import Engine
from farflung.learner.exchange import Exchange
from farflung.learner.lane import Lane
from farflung.learner.run import Run
from farflung.learner.saving import Saver
from farflung.learner.schedule import link
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.transport.urls import require_redis_url

log = logging.getLogger(__name__)

SAY_AFTER_S = 1.0


def join(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    state: Mapping[str, Any] | None = None,
    store: str | os.PathLike[str] | None = None,
    redis: str | None = None,
    name: str | None = None,
    region: str | None = None,
    join_timeout_s: float | None = None,
    leave_timeout_s: float = 60.0,
    restore: bool = True,
    group: Any = None,
) -> Run:
    """Join a run as a learner, and return once `model` holds the run's weights.

    Args:
        model: Plain, compiled, DDP or FSDP2, already on its device.
        optimizer: The inner optimizer, or several.
        state: Things with `state_dict()` to save in the background and restore after a restart.
        store: The run. By default `FARFLUNG_STORE`.
        redis: The bus. By default `FARFLUNG_REDIS`.
        name: Stable across restarts. By default `FARFLUNG_LEARNER`.
        region: A label for the status. By default `FARFLUNG_REGION`.
        join_timeout_s: How long to wait for the weights and for `start_learners`. By default for ever.
        leave_timeout_s: How long leaving waits for the last work to merge.
        restore: False leaves the optimizer and `state` as they are, for a script that loads its own checkpoint.
        group: The process group of this learner's ranks. By default the model's own, or else the world.
    """
    for argument, seconds in (("join_timeout_s", join_timeout_s), ("leave_timeout_s", leave_timeout_s)):
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise UsageError(f"{argument} must be a number of seconds, 0 or more, not {seconds!r}")
    crew = Crew(model, group)
    body = Body(crew, model, optimizer, state)
    joiner = Joiner(body, model, join_timeout_s, restore)

    def connect() -> dict[str, Any]:
        learner, url = _name(name), require_redis_url(redis)
        ledger = Ledger.open(store)
        label = region or os.environ.get("FARFLUNG_REGION", "")
        return joiner.enter(ledger, Channel.open(url, ledger.manifest.run), learner, _label(label))

    facts = body.lead(connect)
    return Run(body, joiner.engine, facts, leave_timeout_s)


def _name(given: str | None) -> str:
    name = given if given is not None else os.environ.get("FARFLUNG_LEARNER", "").strip() or None
    if name is None:
        host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname()).strip("-")[:40] or "learner"
        name = f"{host}-{os.urandom(3).hex()}"
        log.warning("joining as %s; set FARFLUNG_LEARNER to a stable name, or a restart will not find its state", name)
    return check_name(name, "learner name")


def _label(region: str) -> str:
    if not isinstance(region, str) or len(region) > 63 or not region.isprintable():
        raise UsageError(f"{region!r} cannot be a region; use up to 63 printable characters")
    return region


class Joiner:
    """The leading rank's way into a run."""

    def __init__(self, body: Body, model: nn.Module, timeout_s: float | None, restore: bool) -> None:
        self._body, self._model, self._timeout_s, self._restore = body, model, timeout_s, restore
        self.engine: Engine | None = None
        self._awaited = ("", 0.0)

    def enter(self, ledger: Ledger, channel: Channel, name: str, region: str) -> dict[str, Any]:
        body, self._runtime, self._began_at = self._body, ledger.runtime, ledger.runtime.now()
        if any(link(o).schedule for o in body.optimizers.all) and ledger.control().settings.total_tokens is None:
            raise UsageError("ProgressLR needs a run with an end; give it one with `farflung set total_tokens=N`")
        channel.leases()  # an unreachable Redis should not cost an upload first
        body.pack_states()
        genesis = ledger.genesis() or founding.found(ledger, body, self._model, name, self._waiting)
        body.follow(pack(genesis.layout))
        founding.check_base(body, genesis)
        # Only now is the name taken, so that a wrong model cannot put a running learner out of the run.
        fragments = enumerate(genesis.layout.fragments)
        lanes = [Lane(fragment, body.shapes[i], genesis.commit(i), body.dtypes(i)) for i, fragment in fragments]
        exchange = Exchange(ledger, channel, name, region, lanes, body.ferry.pinned)
        seed = int(digest(f"{ledger.manifest.run}/{name}/{exchange.incarnation}".encode())[:8], 16) >> 1
        saver = Saver(body, exchange, seed)
        self.engine = engine = Engine(body, exchange, saver)
        try:
            self._catch_up(engine)
            saver.stored = [entry.key for entry in ledger.store.entries(keys.saves(name))]
            resumed = self._restore and self._restore_saves(engine, saver)
            if self._restore and (resumed or not body.optimizers.empty):
                self._catch_up(engine)
            self._await_start(engine)
        except BaseException:
            engine.close()
            raise
        log.info("%s has joined %s", name, ledger.store.url)
        return {"name": name, "resumed": resumed, "data_seed": saver.data_seed, "steps": exchange.accounts.steps}

    def _waiting(self, what: str) -> None:
        now, problem = self._runtime.now(), self.engine.exchange.problem if self.engine else ""
        if self._timeout_s is not None and now - self._began_at > self._timeout_s:
            detail = f" ({problem})" if problem else ""
            raise JoinTimeoutError(f"gave up joining after {self._timeout_s:g} s, waiting for {what}{detail}")
        if what != self._awaited[0]:
            self._awaited = (what, now + SAY_AFTER_S)
        elif now >= self._awaited[1]:
            self._awaited = (what, math.inf)
            log.warning("waiting for %s", what)

    def _catch_up(self, engine: Engine) -> None:
        if engine.accounts.state == "joining":
            engine.announce("joining", "downloading the weights")
        arrived = engine.catching_up()

        def done() -> bool:
            if arrived():
                return True
            if engine.exchange.refusal:
                raise engine.exchange.refusal
            rolling_back = len({lane.commit.epoch for lane in engine.exchange.lanes if lane.values}) > 1
            self._waiting("a synchronizer to finish a rollback" if rolling_back else "the run's weights to download")
            return False

        engine.wait_until(done, lambda: math.inf)

    def _restore_saves(self, engine: Engine, saver: Saver) -> bool:
        body, exchange = self._body, engine.exchange
        ledger, name = exchange.ledger, exchange.name

        def waiting() -> None:
            self._waiting("an optimizer's state to download")

        source = None
        if save := restoring.own_save(ledger, name):
            engine.announce("joining", "restoring its saved state")
            source = restoring.restore_optimizer(ledger, body, keys.saves(name), waiting)
            body.restore_states(save.states)
            exchange.restore_counts(save.steps, save.tokens)
            saver.data_seed = save.data_seed
            saver.schedule()
            log.info("%s resumes from its save at step %d", name, save.steps)
        if source is None and body.optimizers.all and body.optimizers.fresh:
            engine.announce("joining", "copying a peer's optimizer state")
            if source := restoring.restore_optimizer(ledger, body, keys.SAVES, waiting):
                log.info("%s starts from the optimizer state of %s", name, source)
        return save is not None

    def _await_start(self, engine: Engine) -> None:
        exchange = engine.exchange
        wanted = exchange.control.settings.start_learners

        def started() -> bool:
            if wanted == 1 or exchange.control.started or exchange.control.end:
                return True
            self._waiting(f"{wanted} learners to have joined (start_learners), and a synchronizer to see them")
            return False

        engine.announce("ready", "" if started() else "waiting for start_learners")
        engine.wait_until(started, lambda: math.inf)
        engine.announce("ready")
