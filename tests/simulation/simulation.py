"""One seed: a storm of passing faults, one trouble that lasts or loses work, the run's end, and the checks."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest import mock

from farflung.learner.ranks.messages import RankGoneError
from farflung.ledger.checkpoints import pin
from farflung.protocol.work import work_in
from farflung.schema.control import AdminAction
from farflung.schema.errors import AccessError, ConflictError, FarflungError, UnavailableError, UnmergedWorkError
from farflung.schema.messages import ActionRecorded
from farflung.schema.settings import parse_settings
from farflung.schema.spans import size
from farflung.schema.wire import digest
from farflung.transport.runtime import Timing
from farflung_services.simulator.harness.programs import SynchronizerProgram
from farflung_services.simulator.harness.world import UnexpectedError, World
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status
from farflung_services.synchronizer import housekeeping
from simulation.cast import LEARNERS, SYNCHRONIZERS, ViolationError
from simulation.checks import check
from simulation.faults import Faults
from simulation.lasting import FAULTS
from simulation.losses import LOSSES, ranks_die
from simulation.scripts import POSITIONS, TOKENS_PER_STEP, ranks_of_a_learner

TROUBLES = (*FAULTS, *LOSSES, *LOSSES)
BUDGET = 100 * TOKENS_PER_STEP
STORM_S = 9.0
CALM_S = 90.0
LASTING_S = 90.0
FINISH_S = 240.0
STRAYS_S = 5.0
"""Far more often than in production, so that this clean-up meets the faults too."""
TIMING = Timing(tick_s=0.2, renew_s=0.5, beats_per_interval=4, bucket_s=0.3)


class Simulation:
    def __init__(self, seed):
        self.trouble = TROUBLES[seed % len(TROUBLES)]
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
        self.data, self.endless = choose(["list", "list", "sampler", "stream"]), True
        self.sizes = dict.fromkeys(LEARNERS, 1) | {"a": choose([2, 3] if self.trouble is ranks_die else [1, 1, 2])}
        if self.trouble in LOSSES:
            self.settings |= {"upload_codec": "fp32", "download_codec": "fp32"}  # so that no weight moves by rounding
            self.settings |= choose([{}, {}, {}, {"fragments": 5, "sync_every": 2, "overlap": 0}])
            self.endless = choose([False, False, True])
            self.settings["total_tokens"] = BUDGET if self.endless else None
        self.world = World(parse_settings(self.settings), seed, TIMING, jitter_s=0.002, serialise=True)
        self.world.broker.stream_length = 100
        self.world.tolerates = self._tolerates
        self.random, self.faults = self.world.clock.random, Faults(self.world.clock)
        self.outdated = set()
        """The processes of a run that has been deleted."""
        self._follow_run()

    def __str__(self):
        return f"{self.trouble.__name__}, {self.data}, ranks {self.sizes['a']}, {self.settings}"

    def start_again(self):
        self.outdated.update(self.all_processes())
        self.world.create_run(parse_settings(self.settings))
        self._follow_run()

    def _follow_run(self):
        self.ledger = self.world.ledger
        self._observer = Observer(*self.world.connect(), parallel=False)
        self.processes, self.programs = {}, {}
        """Of a learner, the leading rank's."""
        self.ranks = {}
        """The script and the process of each rank."""
        self.held = {}
        """Each version that a process has held, with the nonce of its record and the hash of the replica."""
        self.operators, self.acknowledged = [], []

    def all_processes(self):
        return [*self.processes.values(), *(process for ranks in self.ranks.values() for _, process in ranks[1:])]

    def _tolerates(self, process, error):
        if isinstance(error, ConflictError):
            return process in self.outdated
        if isinstance(error, RankGoneError):
            return self.sizes.get(process.name, 1) > 1
        if isinstance(error, UnmergedWorkError):
            self.faults.counts["left unmerged"] += 1
            return True
        # At start-up, as on a real machine, a long outage is fatal and the supervisor tries again.
        return isinstance(error, UnavailableError) or (isinstance(error, AccessError) and bool(self.faults.rules))

    def _hold(self, name, commit, replica_hash):
        seen = self.held.setdefault((commit.fragment, commit.version), (commit.nonce, replica_hash))
        if seen != (commit.nonce, replica_hash):
            raise ViolationError(f"{name} holds another version {commit.version} of fragment {commit.fragment}")

    def _launch(self, name, program, bucket=None):
        return self.world.start(name, program, self.faults.link(), bucket)

    def launch_on(self, bucket, synchronizer, learner, tokens):
        programs = {synchronizer: SynchronizerProgram(), learner: ranks_of_a_learner(self, 1, tokens)[0]}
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
            raise ViolationError(f"{self.trouble.__name__}: {harm}; {self.status().warnings}")

    def _ended(self, name):
        """Whether it saw the end of the run, and then exited. A rollback since has an operator start it again."""
        program = self.programs.get(name)
        if not program or not self.processes[name].dead:
            return False
        if name in LEARNERS and not (program.left and program.stop_reason):
            return False
        control = self.ledger.control()
        if name in SYNCHRONIZERS:
            return program.ended and control.finished(self.settings["fragments"])
        return program.generation == control.generation

    def _check_exit(self, name):
        """A learner that says the run is finished has seen commits that hold all of it."""
        script, ledger = self.programs.get(name), self.ledger
        if name not in LEARNERS or not script or not script.left or script.stop_reason not in ("data", "budget"):
            return
        if script.generation != ledger.control().generation:
            return
        work = work_in(ledger.heads())
        short = {"data": size(work.examples) < POSITIONS[self.data], "budget": work.tokens < BUDGET}
        if short[script.stop_reason]:
            raise ViolationError(f"{name} exited as finished, though the commits hold only {work}")

    def _is_down(self, name):
        """Ranks notice each other's deaths by themselves, once they have met."""
        unmet = any(process.dead and not script.ranks for script, process in self.ranks.get(name, ())[1:])
        return name not in self.processes or self.processes[name].dead or unmet

    def _start_learner(self, name):
        for _, process in self.ranks.get(name, ()):
            process.kill()
        scripts = ranks_of_a_learner(self, self.sizes[name])
        self.ranks[name] = [(script, self._launch(name, script)) for script in scripts]
        self.programs[name], self.processes[name] = self.ranks[name][0]
        if len(scripts) == 1:
            scripts[0].after_step = partial(self._watch_learner, name, scripts[0], {})

    def _watch_learner(self, name, script, checked):
        for commit, values in script.published() if script is self.programs.get(name) else ():
            if checked.get(commit.fragment) is not commit:
                checked[commit.fragment] = commit
                self._hold(name, commit, values.hash())

    def _supervise(self, process, ledger, channel):
        while True:
            for name in (*SYNCHRONIZERS, *LEARNERS):
                if not self._is_down(name):
                    continue
                self._check_exit(name)
                if self._ended(name):
                    continue
                if name in LEARNERS:
                    self._start_learner(name)
                else:
                    self.programs[name] = SynchronizerProgram()
                    self.processes[name] = self._launch(name, self.programs[name])
            if self.faults.strikes("bus flushed", 0.05):
                self.world.broker.flush()
            for name in self.faults.down_until:
                if self.faults.strikes(f"{name} outage", 0.02):
                    until = self.world.now + self.random.uniform(0.5, 4)
                    self.faults.down_until[name] = max(self.faults.down_until[name], until)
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

    def await_finish(self, but=None):
        def finished():
            self._restore_everyone()
            idle = all(operator.dead for operator in self.operators)
            return idle and all(self._ended(name) for name, program in self.programs.items() if program is not but)

        if not self.world.run_until(finished, FINISH_S):
            gone = [name for name in LEARNERS if self._ended(name)]
            raise ViolationError(
                f"the run did not finish, and of its learners {gone} have gone: {self.status().reason}"
            )

    def _outlast(self):
        self.world.run(STORM_S)
        self._calm()
        self.trouble(self)
        self._calm()
        self.ledger.record_action(AdminAction(action="stop"), "calm")

    def _lose_work(self):
        """The storm may go on to the run's end."""
        self.world.run(self.random.uniform(0, 3))
        if self.random.random() < 0.5 or not self.ledger.genesis():
            self.faults.severity = 0.0
        self.world.run_until(self.ledger.genesis, CALM_S)
        self.world.clock.later(STORM_S * 2, partial(setattr, self.faults, "severity", 0.0))
        self.trouble(self)
        self.world.run(self.random.uniform(0, STORM_S))
        self.faults.severity = 0.0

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
                self._lose_work() if self.trouble in LOSSES else self._outlast()
                self.await_finish()
                faults.counts[self.trouble.__name__] += 1
                self.commits = check(self)
        except (FarflungError, UnexpectedError) as error:
            raise ViolationError(f"a process failed: {error}") from error
        return digest(b"".join(key.encode() + data for key, (_, data) in sorted(world.bucket.items())))
