"""`farflung.join`: from a model to a `Run`."""

import logging
import math
import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from farflung.learner.disk_cache import DiskCache, open_cache
from farflung.learner.driver import Driver
from farflung.learner.genesis import InitialWeights
from farflung.learner.metric_logger import MetricLogger
from farflung.learner.model.replica import Replica
from farflung.learner.model.sharding.topology import rank_group
from farflung.learner.model.tensors import stages
from farflung.learner.participant import Participant
from farflung.learner.rank import Rank
from farflung.learner.run import Run
from farflung.learner.saves.restoring import restore_optimizer
from farflung.learner.saves.saver import Saver
from farflung.learner.saves.script_state import ScriptState
from farflung.ledger.channel import Channel
from farflung.ledger.connecting import connect
from farflung.ledger.ledger import Ledger
from farflung.ledger.saves import read_extra_state, save_of
from farflung.protocol.learner import events as e
from farflung.protocol.learner.lifecycle import LAST_WEIGHTS_S
from farflung.schema import keys
from farflung.schema.errors import FarflungError, JoinTimeoutError, UsageError
from farflung.schema.messages import About
from farflung.schema.records import Save
from farflung.schema.wire import check_name, digest
from farflung.transport.progress import Progress

log = logging.getLogger(__name__)

SAY_AFTER_S = 1.0
REPAIR_S = 10.0
"""How long a joiner that cannot read the weights waits for a synchronizer to store them again."""
REPLACED = (
    "the run's weights (version %d) have replaced different ones in the model of %s; "
    "to train on from your own, start a new run in another store"
)


def join(
    model: nn.Module | Sequence[nn.Module],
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
    ignore: str | Sequence[str] | None = None,
    also_sync: str | Sequence[str] | None = None,
    tokenizer: Any = None,
) -> Run:
    """Join a run as a learner, and return once `model` holds the run's weights.

    Args:
        model: Already wrapped, sharded and on its device. In a pipeline, this rank's stage, or a list of its stages.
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
        ignore: Glob patterns of tensors that are this learner's own. They may change, and are never exchanged.
        also_sync: Glob patterns of parameters that are frozen now and will change, by an optimizer or not.
        tokenizer: A tokenizer or processor, for exported folders. That of the run's first learner is kept.
    """
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer= takes something with save_pretrained(), not a {type(tokenizer).__name__}")
    for argument, seconds in (("join_timeout_s", join_timeout_s), ("leave_timeout_s", leave_timeout_s)):
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise UsageError(f"{argument} must be a number of seconds, 0 or more, not {seconds!r}")
    if os.environ.get("FARFLUNG_REQUIRE_GPU", "").strip() not in ("", "0") and not torch.cuda.is_available():
        build = "finds no driver or no device" if torch.version.cuda or torch.version.hip else "is a CPU build"
        raise UsageError(
            f"this learner needs a GPU, and PyTorch {build}; to train on the CPU, set FARFLUNG_REQUIRE_GPU=0"
        )
    ranks = rank_group(nn.ModuleList(stages(model)), group)

    def arrive() -> Arrival:
        given = name if name is not None else os.environ.get("FARFLUNG_LEARNER", "").strip() or None
        learner = _generated_name() if given is None else check_name(given, "learner name")
        label = _label(region or os.environ.get("FARFLUNG_REGION", ""))
        about = About(region=label, host=_host(), generated_name=given is None)
        return Arrival(*connect(store, redis, join_timeout_s), learner, about)

    with ExitStack() as cleanup:
        cleanup.callback(ranks.preemption.close)
        cleanup.callback(ranks.close)
        replica = Replica(ranks, model, optimizer, ignore, also_sync)
        joiner = Joiner(replica, state, restore, join_timeout_s, cleanup, tokenizer, caches=True)
        run = joiner.enter(arrive, Ledger.open, leave_timeout_s)
    run._hook_into_process()
    return run


def _generated_name() -> str:
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname()).strip("-")[:40] or "learner"
    name = f"{host}-{os.urandom(3).hex()}"
    log.warning("joining as %s; set FARFLUNG_LEARNER to a stable name, or a restart will not find its state", name)
    return name


def _host() -> str:
    return (os.environ.get("FARFLUNG_HOST") or socket.gethostname())[:253]


def _label(region: str) -> str:
    if not isinstance(region, str) or len(region) > 63 or not region.isprintable():
        raise UsageError(f"{region!r} cannot be a region; use up to 63 printable characters")
    return region


def _seed(*parts: object) -> int:
    """Of 31 bits."""
    return int(digest("/".join(map(str, parts)).encode())[:8], 16) >> 1


@dataclass(frozen=True)
class Arrival:
    """What only the leading rank has."""

    ledger: Ledger
    channel: Channel
    name: str
    about: About


class Joiner:
    """Every rank's way into a run. All that it starts goes into `cleanup`, which the `Run` then takes over."""

    _arrival: Arrival
    _driver: Driver
    """These two exist on the leader alone, so they are used only within `lead`."""

    def __init__(
        self,
        replica: Replica,
        state: Mapping[str, Any] | None,
        restore: bool,
        timeout_s: float | None,
        cleanup: ExitStack,
        tokenizer: object = None,
        caches: bool = False,
    ) -> None:
        self._tokenizer, self._caches = tokenizer, caches
        self._has_finished: Callable[[], bool] = lambda: False
        self._replica, self._ranks, self._lead = replica, replica.ranks, replica.ranks.lead
        self._state = ScriptState(replica, state, restore)
        self._restore, self._timeout_s, self._cleanup = restore, timeout_s, cleanup
        self._now = self._ranks.runtime.now
        self._began_at, self._awaited = self._now(), ("", 0.0)
        self.driver: Driver | None = None

    def enter(self, arrive: Callable[[], Arrival], open_ledger: Callable[[str], Ledger], leave_timeout_s: float) -> Run:
        """The leader calls `arrive`. The other ranks call `open_ledger` with the store's URL."""
        replica, ranks, lead, cleanup = self._replica, self._ranks, self._lead, self._cleanup
        name, is_stable, url, run_id = lead(partial(self._arrive, arrive))
        ledger = self._arrival.ledger if ranks.leads else self._own_ledger(open_ledger, url, run_id)
        replica.io_ranks = ranks.across_nodes(ledger is not None)

        cache = open_cache(ledger, name) if is_stable and self._caches else DiskCache()
        cleanup.callback(lambda: cache.close(finished=self._has_finished()))

        cleanup.callback(lambda: replica.staging.close())
        weights = InitialWeights(replica, ledger, cache, self._tokenizer)
        genesis, settings = lead(lambda: (self._arrival.ledger.genesis(), self._arrival.ledger.manifest.settings))
        genesis = genesis or weights.offer(name, self._state.extra_state(), self._waiting)
        if not weights.offered(genesis.layout):
            replica.use_layout(genesis.layout)
        weights.check_base(genesis)

        saver = Saver(replica, ledger, self._state, cache)
        rank = Rank(replica, ledger, cache, name, saver, settings)
        cleanup.callback(lambda: rank.stop(min(LAST_WEIGHTS_S, max(0.0, ranks.preemption.seconds_left() - 1.0))))
        brought = replica.sample()  # also a barrier, so that every rank is ready for orders
        # Only now is the name taken, so that a wrong model cannot put a running learner out of the run.
        incarnation, stored = lead(self._start_driver)
        version = lead(self._catch_up)
        if replica.sample() != brought and ranks.leads:
            log.warning(REPLACED, version, name)

        save = self._restore_saves(saver, name) if self._restore else None
        data_seed = save.data_seed if save else _seed(run_id, name, incarnation)
        saver.begin(lambda serial: keys.save(name, incarnation, serial, run_id, ""), data_seed, set(stored))
        lead(self._await_start)

        metrics = MetricLogger(ledger, name, incarnation, replica.shard_map.leads_stage)
        cleanup.callback(lambda: metrics.close(ranks.preemption.seconds_left() - 0.5))
        participant = Participant(rank, self.driver, name, save.steps if save else 0, cleanup)
        run = Run(participant, metrics, name, save is not None, data_seed, _seed(run_id), leave_timeout_s)
        participant.cleanup = cleanup.pop_all()
        run._incarnation = incarnation
        self._has_finished = lambda: participant.stop_reason not in (None, "preempted")
        return run

    def _arrive(self, arrive: Callable[[], Arrival]) -> tuple[str, bool, str, str]:
        self._arrival = arrival = arrive()
        self._cleanup.callback(arrival.channel.bus.close)
        return arrival.name, not arrival.about.generated_name, arrival.ledger.store.url, arrival.ledger.manifest.run

    def _own_ledger(self, open_ledger: Callable[[str], Ledger], url: str, run_id: str) -> Ledger | None:
        """A rank without the credentials, or the directory, only makes no transfers."""
        try:
            ledger = open_ledger(url)
        except FarflungError as error:
            log.warning("rank %d leaves the transfers to the other ranks: %s", self._ranks.rank, error)
            return None
        return ledger if ledger.manifest.run == run_id else None

    def _start_driver(self) -> tuple[int, list[str]]:
        arrival, isotropy = self._arrival, self._replica.isotropy
        self._driver = Driver(arrival.ledger, arrival.channel, self._ranks, arrival.name, arrival.about, isotropy)
        self.driver = self._driver
        self._cleanup.callback(self._driver.close)
        return self._driver.incarnation, [entry.key for entry in arrival.ledger.saves(keys.saves(arrival.name))]

    def _await_start(self) -> None:
        wanted = self._driver.settings().start_learners
        what = f"{wanted} learners to have joined (start_learners), and a synchronizer to see them"
        self._driver.serve(e.Join(), lambda: self._waiting(what))
        log.info("%s has joined %s", self._arrival.name, self._arrival.ledger.store.url)

    def _waiting(self, what: str) -> None:
        now, problem = self._now(), str(self.driver.protocol.problems) if self.driver else ""
        if self._timeout_s is not None and now - self._began_at > self._timeout_s:
            detail = f" ({problem})" if problem else ""
            raise JoinTimeoutError(f"gave up joining after {self._timeout_s:g} s, waiting for {what}{detail}")
        if what != self._awaited[0]:
            self._awaited = (what, now + SAY_AFTER_S)
        elif now >= self._awaited[1]:
            self._awaited = (what, math.inf)
            log.warning("waiting for %s", what)

    def _catch_up(self) -> int:
        """Returns the newest version that it has put in the model."""
        driver, refused_at = self._driver, self._now()
        problems, fragments = driver.protocol.problems, driver.protocol.replica.fragments
        progress = Progress(self._ranks.runtime, "downloading the fragments")

        def waiting() -> None:
            nonlocal refused_at
            if not problems.refusal:
                refused_at = self._now()
            elif self._now() - refused_at > REPAIR_S:
                raise problems.refusal
            progress.reach(sum(fragment.published.readable for fragment in fragments), len(fragments))
            rolling_back = len({commit.generation for commit, _ in driver.published()}) > 1
            self._waiting("a synchronizer to finish a rollback" if rolling_back else "the run's weights to download")

        driver.tell(e.PhaseBegun("downloading the weights"))
        driver.serve(e.CatchUp(), waiting)
        return max(fragment.adopted.version for fragment in fragments)

    def _restore_saves(self, saver: Saver, name: str) -> Save | None:
        lead, optimizers = self._lead, self._replica.optimizers

        def restore_from(prefix: str, phase: str) -> str | None:
            lead(lambda: self._driver.tell(e.PhaseBegun(phase)))
            waiting = partial(self._waiting, "an optimizer's state to download")
            return restore_optimizer(lambda: self._arrival.ledger, saver.parts, prefix, waiting)

        def extra_state() -> dict[str, bytes]:
            commits = [fragment.adopted for fragment in self._driver.protocol.replica.fragments]
            return read_extra_state(self._arrival.ledger, commits)

        save, source = lead(lambda: save_of(self._arrival.ledger, name)), None
        if save:
            source = restore_from(keys.saves(name), "restoring its saved state")
            self._state.restore(save)
            lead(partial(self._resume, save))
        self._state.restore_extra(save.extra_state if save else lead(extra_state))
        if source is None and lead(lambda: bool(optimizers.all) and optimizers.fresh):
            source = restore_from(keys.SAVES, "copying a peer's optimizer state")
        if source and self._ranks.leads:
            log.info("%s starts from the optimizer state of %s", name, source)
        if save or source:  # that took time
            lead(self._catch_up)
        return save

    def _resume(self, save: Save) -> None:
        driver = self._driver
        driver.tell(e.Restored(save.steps, save.tokens))
        driver.counters.steps, driver.counters.tokens = save.steps, save.tokens
        log.info("%s resumes from its save at step %d", self._arrival.name, save.steps)
