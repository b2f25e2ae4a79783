"""Keeping one node of a learner or an evaluator running, until the run has no more use for it."""

import math
import os
import tempfile
import time
from pathlib import Path

from farflung.integrations import auto
from farflung.protocol.learner.lifecycle import PREEMPTED
from farflung_services.launch import shell
from farflung_services.launch.agent.context import STOPPED, JobContext
from farflung_services.launch.agent.monitor import RunMonitor
from farflung_services.launch.spec import LEAVE_S, JobSpec, Report
from farflung_services.launch.stage import Stage
from farflung_services.local.exits import report_exit
from farflung_services.local.supervisor import Child

DISMISSED = Report("dismissed", "it was told to leave")
FINISHED = Report("finished", "the run has ended")
ASK_EVERY_S, LOOK_EVERY_S = 2.0, 30.0
ORPHANS_S = 5.0
RENDEZVOUS_PORTS = range(20_000, 30_000)


def command_of(spec: JobSpec, monitor: RunMonitor) -> list[str]:
    """Every node finds the same port. Two learners on one machine seldom do, and a restart takes the next."""
    one_rank = shell.run_command(spec.command)
    if spec.nodes * spec.ranks == 1:
        return one_rank
    rendezvous = ["--standalone"]
    if spec.nodes > 1:
        first = os.environ.get("FARFLUNG_FIRST_NODE") or os.environ["SKYPILOT_NODE_IPS"].split()[0]
        node = os.environ.get("SKYPILOT_NODE_RANK") or os.environ["SLURM_NODEID"]
        joins = monitor.joins(os.environ["FARFLUNG_LEARNER"])
        port = RENDEZVOUS_PORTS[(int(spec.ticket, 16) + joins) % len(RENDEZVOUS_PORTS)]
        rendezvous = [
            f"--nnodes={spec.nodes}",
            f"--node-rank={node}",
            f"--master-addr={first}",
            f"--master-port={port}",
        ]
    return ["torchrun", *rendezvous, f"--nproc-per-node={spec.ranks}", "--no-python", *one_rank]


class Attempt:
    """One start of the script."""

    def __init__(self, context: JobContext, monitor: RunMonitor, script: Child) -> None:
        self._context, self._monitor, self._script = context, monitor, script
        self._limit_s, self._finished_at = context.spec.stalled_after_s, math.inf
        self._stalled_looks = 0
        self.merged_s = 0.0
        """The time of its steps that have merged. A large model starts for minutes, so its age proves nothing."""
        self.interruption = ""

    def wait(self) -> Report | None:
        """Until the script has ended. Returns a report if it is not to be started again."""
        ask_at = look_at = 0.0
        while self._script.status is None and self._context.rest(0.2):
            now = time.monotonic()
            if now >= ask_at:
                ask_at = now + ASK_EVERY_S
                if self._monitor.dismissed():
                    return DISMISSED
            if now >= look_at:
                look_at = now + min(LOOK_EVERY_S, self._limit_s / 4)
                if self._outstays_the_run(now):
                    return Report("finished", f"the script was stopped {self._limit_s:.0f} s after the run's end")
                self._read_heartbeat()
                if self._stalled_looks > 1:  # the first look after an outage finds an old heartbeat
                    self.interruption = "took no step for too long"
                    return None
        if self._context.signalled:
            return STOPPED
        self._read_heartbeat()
        return None

    def _outstays_the_run(self, now: float) -> bool:
        finished = self._monitor.stage() >= Stage.FINISHED
        self._finished_at = min(self._finished_at, now) if finished else math.inf
        return now - self._finished_at > self._limit_s

    def _read_heartbeat(self) -> None:
        stalled = False
        for age_s, heartbeat in self._monitor.heartbeats():
            is_of_this_start = age_s + heartbeat.totals.elapsed_s < self._script.age_s
            if heartbeat.learner == os.environ["FARFLUNG_LEARNER"] and is_of_this_start:
                self.merged_s = heartbeat.totals.merged_steps * heartbeat.mean_step_s
                self.interruption = "was preempted" if heartbeat.phase == PREEMPTED else ""
                stalled = heartbeat.state != "left" and age_s + heartbeat.idle_s > self._limit_s
        self._stalled_looks = self._stalled_looks + 1 if stalled else 0


def train(context: JobContext) -> Report:
    monitor = RunMonitor(context)
    monitor.wait_for_run()
    report = _reason_not_to_start(context, monitor)
    if report:
        return report
    with tempfile.TemporaryDirectory(prefix="farflung-") as folder:
        joins = Path(folder) / "report"
        env = auto.environment(os.environ, joins) if context.spec.role == "learner" else os.environ
        script = Child("the script", command_of(context.spec, monitor), env, context.say)
        try:
            while True:
                report = _supervise(context, monitor, script, joins) or _reason_not_to_start(context, monitor)
                if report:
                    return report
                script.command = command_of(context.spec, monitor)
                script.start()
        finally:
            script.stop(LEAVE_S)


def _reason_not_to_start(context: JobContext, monitor: RunMonitor) -> Report | None:
    if context.signalled:
        return STOPPED
    if monitor.stage() >= Stage.STOPPING:
        return FINISHED
    return DISMISSED if monitor.dismissed() else None


def _supervise(context: JobContext, monitor: RunMonitor, script: Child, joins: Path) -> Report | None:
    """One start, and the wait for the next. Returns a report if there is to be none."""
    attempt = Attempt(context, monitor, script)
    report = attempt.wait()
    if report:
        return report
    script.stop(ORPHANS_S)
    has_joined = context.spec.role != "learner" or auto.has_reached(joins, auto.JOINED)
    was_preempted = attempt.interruption == "was preempted"
    report_exit(None, joins, os.environ["FARFLUNG_LEARNER"], script.status or 0, script.last_lines, was_preempted)
    joins.unlink(missing_ok=True)
    if monitor.stage() >= Stage.STOPPING:
        return FINISHED
    if script.status == 0 and not attempt.interruption:
        return Report("finished", "the script has ended by itself") if has_joined else Report("failed", auto.NOT_JOINED)
    how = attempt.interruption or script.ending
    # A preemption counts too, since torchrun sends SIGTERM to the other ranks when one has crashed. An outage does not.
    is_its_own_fault = monitor.wait_for_run()
    worked_s = attempt.merged_s if context.spec.role == "learner" else script.age_s
    wait_s = script.count_crash(worked_s) if is_its_own_fault else 1.0
    if script.crashes > context.spec.restarts:
        context.say("\n  | ".join(["farflung: its last lines were:", *script.last_lines]))
        errors = [line for line in script.last_lines if "error" in line.lower()]
        cause = "".join((errors or list(script.last_lines))[-1:])
        return Report("failed", f"given up after {script.crashes} crashes in a row; it {how}. {cause}")
    context.say(f"farflung: the script {how}, and is started again in {wait_s:g} s")
    context.rest(wait_s)
    return None
