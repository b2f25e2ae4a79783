"""One seed: a storm of passing faults, a calm, a lasting fault, the end of the run, and then the checks."""

import random
from collections import Counter
from contextlib import suppress
from unittest import mock

import torch
from torch import nn

from farflung.ledger.pins import pin
from farflung.ledger.verify import verify
from farflung.ledger.weights import read_weights
from farflung.protocol.learner.accounts import CREDIT_INTERVALS
from farflung.schema.control import AdminAction
from farflung.schema.errors import AccessError, ConflictError, FarflungError, UnavailableError
from farflung.schema.messages import ActionRecorded
from farflung.schema.settings import parse_settings
from farflung.schema.wire import digest
from farflung.transport.runtime import Timing
from farflung_services.simulator.harness.programs import Learner, SynchronizerProgram
from farflung_services.simulator.harness.world import UnexpectedError, World
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status
from farflung_services.synchronizer import housekeeping
from simulation.cast import LEARNERS, SYNCHRONIZERS, ViolationError
from simulation.faults import Faults
from simulation.lasting import FAULTS, one_learners_keys_are_unreadable

STORM_S = 9.0
CALM_S = 90.0
STEP_S = 0.25
TOKENS_PER_STEP = 10
LASTING_S = 90.0
STRAYS_S = 5.0
"""Far more often than in production, so that this clean-up meets the faults too."""
TIMING = Timing(tick_s=0.2, renew_s=0.5, beats_per_interval=4)


class Simulation:
    def __init__(self, seed):
        self.noise = torch.Generator().manual_seed(seed)
        choose = random.Random(f"settings {seed}").choice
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
            self.settings["carry"] = choose(["auto", "auto", "auto", 0])
        self.lasting_fault = FAULTS[seed % len(FAULTS)]
        self.world = World(parse_settings(self.settings), seed, TIMING, jitter_s=0.002, serialise=True)
        self.world.broker.stream_length = 100
        self.world.tolerates = self._tolerates
        self.random, self.faults = self.world.clock.random, Faults(self.world.clock)
        self.outdated = set()
        """The processes of a run that has been deleted."""
        self._follow_run()

    def start_again(self):
        self.outdated.update(self.processes.values())
        self.world.create_run(parse_settings(self.settings))
        self._follow_run()

    def _follow_run(self):
        self.ledger = self.world.ledger
        self._observer = Observer(*self.world.connect(), parallel=False)
        self.processes, self.programs = {}, {}
        self.held = {}
        """Each version that a process has held, with the nonce of its record and the hash of the replica."""
        self.operators, self.acknowledged = [], []

    def _tolerates(self, process, error):
        if isinstance(error, ConflictError):
            return process in self.outdated
        # At start-up, as on a real machine, a long outage is fatal and the supervisor tries again.
        return isinstance(error, UnavailableError) or (isinstance(error, AccessError) and bool(self.faults.rules))

    def _hold(self, name, commit, replica_hash):
        seen = self.held.setdefault((commit.fragment, commit.version), (commit.nonce, replica_hash))
        if seen != (commit.nonce, replica_hash):
            raise ViolationError(f"{name} holds another version {commit.version} of fragment {commit.fragment}")

    def _launch(self, name, program, bucket=None):
        return self.world.start(name, program, self.faults.link(), bucket)

    def launch_on(self, bucket, synchronizer, learner, tokens):
        programs = {synchronizer: SynchronizerProgram(), learner: self._learner(learner, tokens)}
        return [self._launch(name, program, bucket) for name, program in programs.items()]

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()

    def operate(self, change):
        self._launch("operator", lambda process, ledger, channel: ledger.record_action(change, "operator"))

    def status(self):
        return build_status(self._observer.observe())

    def owner(self):
        """The process that has fragment 0, once the synchronizers have settled."""

        def settled():
            status = self.status()
            sound = [one for one in status.synchronizers if not one.problem]
            return len(sound) == 2 and all(fragment.synchronizer for fragment in status.fragments)

        self.world.run_until(settled, 30)
        self.world.run(2)
        return self.status().fragments[0].synchronizer.partition("-")[0]

    def expect(self, healthy, code=None, *words, critical=False, within_s=LASTING_S):
        """Every fragment merges the healthy learners' work three more times, and a warning has these words."""
        seen = {head.fragment: head.version for head in self.ledger.heads(readable=True)}
        merges, named = Counter(), []

        def holds():
            for head in self.ledger.heads(readable=True):
                if head.version > seen.get(head.fragment, 0):
                    seen[head.fragment] = head.version
                    merges[head.fragment] += {entry.learner for entry in head.merged} >= set(healthy)
            if code and not named:
                alerts = (one for one in self.status().warnings if (one.code, one.critical) == (code, critical))
                named.extend(one for one in alerts if all(word in one.message for word in words))
            return (named or not code) and (not healthy or (seen and all(merges[index] >= 3 for index in seen)))

        if not self.world.run_until(holds, within_s):
            harm = f"the status has no {code}" if code and not named else "the healthy parts stopped committing"
            raise ViolationError(f"{self.lasting_fault.__name__}: {harm}; {self.status().warnings}")

    def _ended(self, name):
        """Whether it saw the end of the run, and then exited."""
        program = self.programs.get(name)
        return program and (program.left and program.stop_reason if name in LEARNERS else program.ended)

    def _supervise(self, process, ledger, channel):
        while True:
            for name in (*SYNCHRONIZERS, *LEARNERS):
                if not self._ended(name) and (name not in self.processes or self.processes[name].dead):
                    self.programs[name] = self._learner(name) if name in LEARNERS else SynchronizerProgram()
                    self.processes[name] = self._launch(name, self.programs[name])
            if self.faults.strikes("bus flushed", 0.05):
                self.world.broker.flush()
            for name in self.faults.down_until:
                if self.faults.strikes(f"{name} outage", 0.02):
                    self.faults.down_until[name] = self.world.now + self.random.uniform(0.5, 4)
            if self.faults.strikes("admin action", 0.25):
                self.operators.append(self._launch("operator", self._operate))
            process.sleep(0.5)

    def _watch_synchronizers(self, process, ledger, channel):
        while True:
            for name in SYNCHRONIZERS:
                synchronizer = name in self.programs and self.programs[name].synchronizer
                if synchronizer and synchronizer.problem() != "starting" and not self.processes[name].dead:
                    for owned in synchronizer.driver.owned_fragments():
                        if owned.head.nonce:  # without one, it stands in for a damaged record
                            self._hold(name, owned.head, owned.head.hash)
            process.sleep(0.3)

    def _learner(self, name, tokens=TOKENS_PER_STEP):
        model, checked = nn.ParameterList([torch.randn(64, generator=self.noise) for _ in range(2)]), {}
        weights = [parameter.data for parameter in model]

        def train():
            for tensor in weights:
                tensor.add_(torch.randn(64, generator=self.noise), alpha=0.01)
            if self.faults.strikes("learner diverges", 0.01):
                weights[0][0] = torch.nan

        def after_step():
            for commit, values in learner.published() if learner is self.programs.get(name) else ():
                if checked.get(commit.fragment) is not commit:
                    checked[commit.fragment] = commit
                    self._hold(name, commit, values.hash())
            if not learner.stop_reason and self.faults.strikes("learner leaves", 0.01):
                learner.leave_timeout_s = 3
                learner.leave()

        learner = Learner(model, None, train, STEP_S * self.random.uniform(0.8, 1.6), tokens)
        learner.after_step = after_step
        return learner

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
            change = AdminAction(action=action, name=name, weight=self.random.choice([0, 0.5, 2]))
            self.acknowledged.append(control := ledger.record_action(change, "operator"))
            channel.announce(ActionRecorded(position=control.position))

    def _restore_everyone(self):
        """Asked again and again, since an operator or a quarantine may still be on its way."""
        control = self.ledger.control()
        for name in LEARNERS:
            if control.holds(name) or not control.weight(name):
                self.ledger.record_action(AdminAction(action="resume", name=name), "calm")
                self.ledger.record_action(AdminAction(action="weight", name=name, weight=1), "calm")

    def _calm(self):
        self.faults.severity = 0.0
        before = {head.fragment: head.version for head in self.ledger.heads()}

        def recovered():
            self._restore_everyone()
            heads = all(operator.dead for operator in self.operators) and self.ledger.heads()
            return heads and all(
                h.version > before.get(h.fragment, 0) and len(h.merged) == len(LEARNERS) for h in heads
            )

        if not self.world.run_until(recovered, CALM_S):
            raise ViolationError("the calm brought no round with every learner in it")

    def _end(self):
        self.ledger.record_action(AdminAction(action="stop"), "calm")
        if not self.world.run_until(lambda: all(map(self._ended, (*LEARNERS, *SYNCHRONIZERS))), CALM_S):
            raise ViolationError("not every process ended by itself")

    def _check(self):
        ledger, _ = self.world.connect()
        heads = ledger.heads()
        commits = [ledger.require_commit(h.fragment, version) for h in heads for version in range(h.version + 1)]
        recorded = {(commit.fragment, commit.version): (commit.nonce, commit.hash) for commit in commits}
        if any(recorded.get(version) != held for version, held in self.held.items()):
            raise ViolationError("a process held a version that is not in the one history")
        merges = Counter(entry.ref.key for commit in commits for entry in commit.merged)
        if max(merges.values()) > 1:
            raise ViolationError(f"{merges.most_common(1)[0][0]} was applied twice")
        self._check_tokens(commits, len(heads))
        problems = verify(ledger).problems
        if self.lasting_fault is one_learners_keys_are_unreadable:  # a takeover had to do without merged work
            problems = [problem for problem in problems if "another momentum" not in problem]
        if problems:
            raise ViolationError(problems[0])
        for control in self.acknowledged:
            if control.position and ledger.admin_record(control.position).control != control:
                raise ViolationError("an acknowledged admin action was lost")
        published = read_weights(ledger)
        if not all(tensor.isfinite().all() for tensor in published.values()):
            raise ViolationError("the published weights are not finite")
        for name in LEARNERS:
            if not all(
                torch.equal(published[key], value) for key, value in self.programs[name].model.state_dict().items()
            ):
                raise ViolationError(f"{name} ended with other weights than the published ones")
        self.commits = len(commits) - len(heads)

    def _check_tokens(self, commits, fragments):
        """Each learner can account for all its tokens, and the budget's count holds little that never merged."""
        for _, beat in self.world.connect()[1].learners():
            totals = beat.totals
            accounted = totals.merged_tokens + totals.in_flight_tokens + sum(n for _, n in totals.lost_tokens)
            if beat.state == "left" and abs(accounted + totals.restored_tokens - beat.tokens) > 1:
                raise ViolationError(f"{beat.learner} accounts for {accounted} tokens of {beat.tokens}")
        merged = sum(entry.tokens for commit in commits for entry in commit.merged) / fragments
        processes = sum(one.startswith("claims/") for one in self.world.bucket)
        credit = processes * CREDIT_INTERVALS * self.settings["sync_every"] * TOKENS_PER_STEP
        if (counted := self.ledger.control().useful_tokens) > merged + credit:
            raise ViolationError(f"{counted} tokens count towards the budget, but only {merged} merged")

    def run(self):
        """Raises if a promise is broken. Returns a digest of everything stored, which a replay must repeat."""
        world, faults = self.world, self.faults
        try:
            with world, mock.patch.object(housekeeping, "STRAYS_S", STRAYS_S):
                world.start("supervisor", self._supervise)
                world.start("watcher", self._watch_synchronizers)
                faults.severity = self.random.choice([0.0, 0.0, 0.3])
                world.run(1.5)
                faults.severity = self.random.choice([0.3, 1.0, 2.0])
                world.run(STORM_S)
                self._calm()
                self.lasting_fault(self)
                self._calm()
                self._end()
                faults.counts[self.lasting_fault.__name__] += 1
                self._check()
        except (FarflungError, UnexpectedError) as error:
            raise ViolationError(f"a process failed: {error}") from error
        return digest(b"".join(key.encode() + data for key, (_, data) in sorted(world.bucket.items())))
