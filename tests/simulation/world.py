"""One seed: a storm, then a calm in which the run must go on and end, then the checks."""

import logging
from collections import Counter
from contextlib import suppress
from unittest import mock

import torch
from torch import nn

from farflung.core.control import Change
from farflung.core.errors import ConflictError, FarflungError, UnavailableError
from farflung.core.messages import Amended
from farflung.core.settings import parse_settings
from farflung.core.wire import digest
from farflung.learner import exchange
from farflung.learner.body import Body
from farflung.learner.crew import Crew
from farflung.learner.joining import Joiner
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import pin
from farflung.ledger.verify import verify
from farflung.ledger.weights import read_weights
from farflung_services.synchronizer import service
from simulation.clock import Clock, Process
from simulation.network import MemoryBus, MemoryStore, Network, Observed

STORM_S = 9.0
CALM_S = 90.0
STEP_S = 0.25
LEARNERS = ("a", "b", "c")
SYNCHRONIZERS = ("s1", "s2")


class ViolationError(AssertionError):
    pass


class _Errors(logging.Handler):
    """The product logs an error only for what it did not expect."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(record)


class World:
    def __init__(self, seed):
        self.seed = seed
        self.clock = Clock(seed)
        self.random, self.network = self.clock.random, Network(self.clock)
        self.noise = torch.Generator().manual_seed(seed)
        choose = self.random.choice
        self.settings = {
            "mode": choose(["decoupled"] * 3 + ["lockstep"]),
            "sync_every": 6,
            "overlap": choose([0, 3]),
            "fragments": choose([1, 2, 2]),
            "quorum": choose([1, 1, 2]),
            "merge": choose(["rda", "mean"]),
            "download_codec": choose(["int4", "int2", "fp32"]),
            "keep_versions": choose([0, 2, 30]),
            "snapshot_every": choose([1, 3]),
            "learner_timeout_s": 3,
            "save_every": choose([0, 1]),
        }
        if self.settings["mode"] == "decoupled":
            self.settings["warm_up_rounds"] = choose([0, 8])
        self.ledger = self._ledger(Process(self.clock, "checks"), Observed, create=True)
        self.processes = {}
        self.held = {}
        """Each version that a process has held, with the token of its record and the hash of the replica."""
        self.models = {}
        self.operators, self.acknowledged = [], []
        self.ended = set()

    def _ledger(self, process, kind=MemoryStore, create=False):
        store = kind(self.network, process)
        return Ledger.create(store, parse_settings(self.settings), process) if create else Ledger(store, process)

    def _hold(self, who, commit, replica_hash):
        seen = self.held.setdefault((commit.fragment, commit.version), (commit.token, replica_hash))
        if seen != (commit.token, replica_hash):
            raise ViolationError(f"{who} holds another version {commit.version} of fragment {commit.fragment}")

    def _launch(self, name, work):
        process = self.processes[name] = Process(self.clock, name)

        def run():
            # At start-up, as on a real machine, an outage is fatal and the supervisor tries again.
            with suppress(UnavailableError):
                work(process, self._ledger(process), Channel(MemoryBus(self.network, process)))
            process.dead = True

        self.clock.start(process, run)
        return process

    def _supervise(self):
        while True:
            for name in (*SYNCHRONIZERS, *LEARNERS):
                if name not in self.ended and (name not in self.processes or self.processes[name].dead):
                    self._launch(name, self._learn if name in LEARNERS else self._synchronize)
            if self.network.fault("bus flushed", 0.05):
                self.network.flush()
            for name in self.network.down_until:
                if self.network.fault(f"{name} outage", 0.02):
                    self.network.down_until[name] = self.clock.now + self.random.uniform(0.5, 4)
            if self.network.fault("admin action", 0.25):
                self.operators.append(self._launch("operator", self._operate))
            self.clock.block(0.5)

    def _synchronize(self, process, ledger, channel):
        synchronizer = service.Synchronizer(ledger, channel, name=f"{process.name}-{process.token()[:6]}")
        synchronizer.start()

        def clean() -> float:
            with suppress(UnavailableError):
                synchronizer.housekeeping.payloads()
                if self.random.random() < 0.2:
                    synchronizer.housekeeping.strays()
            return 2.0

        process.spawn("clean", clean)
        while not synchronizer.finished():
            for shard in synchronizer.driver.shards():
                self._hold(process.name, shard.head, shard.head.hash)
            process.sleep(0.3)
        synchronizer.close()
        self.ended.add(process.name)

    def _learn(self, process, ledger, channel):
        model = nn.ParameterList([torch.randn(64, generator=self.noise) for _ in range(2)])
        joiner = Joiner(Body(Crew(model), model, None, None), model, None, restore=True)
        joiner.enter(ledger, channel, process.name, "")
        engine, step_s, checked = joiner.engine, STEP_S * self.random.uniform(0.8, 1.6), {}
        while not engine.stop_reason and not self.network.fault("learner leaves", 0.01):
            process.sleep(step_s)
            for parameter in model:
                parameter.data.add_(torch.randn(64, generator=self.noise), alpha=0.01)
            if self.network.fault("learner diverges", 0.01):
                model[0].data[0] = torch.nan
            engine.accounts.step(10, process.now())
            if engine.wants():
                engine.attend()
            for lane in engine.exchange.lanes:
                if lane.values and checked.get(lane.index) is not lane.commit:
                    checked[lane.index] = lane.commit
                    self._hold(process.name, lane.commit, lane.values.hash())
        engine.leave(60 if engine.stop_reason else 3)
        engine.close()
        if engine.stop_reason:
            self.models[process.name] = model
            self.ended.add(process.name)

    def _operate(self, process, ledger, channel):
        name = self.random.choice(LEARNERS)
        action = self.random.choice(["pause", "resume", "weight", "checkpoint", "checkpoint", "rollback", "rollback"])
        if action == "checkpoint":
            with suppress(ConflictError):
                self.acknowledged.append(pin(ledger, name, "operator"))
            return
        if action == "rollback":
            name = next(iter(ledger.control().checkpoints), None)
        if name:
            change = Change(action=action, name=name, weight=self.random.choice([0, 0.5, 2]))
            self.acknowledged.append(control := ledger.amend(change, "operator"))
            channel.announce(Amended(position=control.position))

    def _restore_everyone(self):
        """Asked again and again, since an operator or a quarantine may still be on its way."""
        control = self.ledger.control()
        for name in LEARNERS:
            if control.holds(name) or not control.weight(name):
                self.ledger.amend(Change(action="resume", name=name), "calm")
                self.ledger.amend(Change(action="weight", name=name, weight=1), "calm")

    def _calm(self):
        self.network.severity = 0.0
        before = {head.fragment: head.version for head in self.ledger.heads()}

        def recovered():
            self._restore_everyone()
            heads = all(operator.dead for operator in self.operators) and self.ledger.heads()
            return heads and all(
                h.version > before.get(h.fragment, 0) and len(h.merged) == len(LEARNERS) for h in heads
            )

        if not self.clock.run(recovered, CALM_S):
            raise ViolationError("the calm brought no round with every learner in it")
        self.ledger.amend(Change(action="stop"), "calm")
        if not self.clock.run(lambda: self.ended == {*LEARNERS, *SYNCHRONIZERS}, CALM_S):
            raise ViolationError("not every process ended by itself")

    def _check(self):
        ledger = self._ledger(Process(self.clock, "checks"), Observed)
        heads = ledger.heads()
        commits = [ledger.require_commit(h.fragment, version) for h in heads for version in range(h.version + 1)]
        recorded = {(commit.fragment, commit.version): (commit.token, commit.hash) for commit in commits}
        if any(recorded.get(version) != held for version, held in self.held.items()):
            raise ViolationError("a process held a version that is not in the one history")
        merges = Counter(entry.stored.key for commit in commits for entry in commit.merged)
        if max(merges.values()) > 1:
            raise ViolationError(f"{merges.most_common(1)[0][0]} was applied twice")
        if problems := verify(ledger).problems:
            raise ViolationError(problems[0])
        for control in self.acknowledged:
            if control.position and ledger.amendment(control.position).control != control:
                raise ViolationError("an acknowledged admin action was lost")
        published = read_weights(ledger)
        if not all(tensor.isfinite().all() for tensor in published.values()):
            raise ViolationError("the published weights are not finite")
        for name in LEARNERS:
            if not all(torch.equal(published[key], value) for key, value in self.models[name].state_dict().items()):
                raise ViolationError(f"{name} ended with other weights than the published ones")
        self.commits = len(commits) - len(heads)

    def run(self):
        """Raises if a promise is broken. Returns a digest of everything stored, which a replay must repeat."""
        errors = _Errors()
        loggers = [logging.getLogger(name) for name in ("farflung", "farflung_services")]
        quiet = {"handlers": [errors], "propagate": False}
        try:
            with (
                mock.patch.multiple(loggers[0], **quiet),
                mock.patch.multiple(loggers[1], **quiet),
                mock.patch.multiple(service, TICK_S=0.2, RENEW_S=0.5),  # fewer idle turns, which are most of the cost
                mock.patch.object(exchange, "BEATS_PER_INTERVAL", 4),
            ):
                self.clock.start(Process(self.clock, "supervisor"), self._supervise)
                self.network.severity = self.random.choice([0.0, 0.0, 0.3])
                self.clock.run(lambda: False, 1.5)
                self.network.severity = self.random.choice([0.3, 1.0, 2.0])
                self.clock.run(lambda: errors.records, STORM_S)
                if not errors.records:
                    self._calm()
                if errors.records:
                    raise ViolationError("an unexpected error was logged") from errors.records[0].exc_info[1]
                self._check()
        except FarflungError as error:
            raise ViolationError(f"a process failed: {error}") from error
        finally:
            self.clock.close()
        return digest(b"".join(key.encode() + data for key, (_, data) in sorted(self.network.objects.items())))
