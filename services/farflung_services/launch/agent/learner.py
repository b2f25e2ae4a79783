"""Keeping one node of a learner running, until the run has no more use for it."""

import math
import os
import time

from farflung.protocol.learner.lifecycle import PREEMPTED
from farflung.schema.messages import Heartbeat
from farflung_services.launch.agent.crashes import Crashes, is_stuck
from farflung_services.launch.agent.post import STOPPED, Post
from farflung_services.launch.agent.program import Program
from farflung_services.launch.agent.watch import Watch
from farflung_services.launch.orders import LEAVE_S, Orders, Report

DISMISSED = Report("dismissed", "it was told to leave")
FINISHED = Report("finished", "the run has ended")
ASK_EVERY_S, LOOK_EVERY_S = 2.0, 30.0
ORPHANS_S = 5.0
RENDEZVOUS_PORTS = range(20_000, 30_000)


def command_of(orders: Orders) -> list[str]:
    """Every node finds the same port from the ticket, and two learners on one machine seldom do."""
    if orders.nodes * orders.ranks == 1:
        return list(orders.command)
    meeting = ["--standalone"]
    if orders.nodes > 1:
        first = os.environ.get("FARFLUNG_FIRST_NODE") or os.environ["SKYPILOT_NODE_IPS"].split()[0]
        node = os.environ.get("SKYPILOT_NODE_RANK") or os.environ["SLURM_NODEID"]
        port = RENDEZVOUS_PORTS[int(orders.ticket, 16) % len(RENDEZVOUS_PORTS)]
        meeting = [f"--nnodes={orders.nodes}", f"--node-rank={node}", f"--master-addr={first}", f"--master-port={port}"]
    return ["torchrun", *meeting, f"--nproc-per-node={orders.ranks}", "--no-python", *orders.command]


class Attempt:
    """One start of the script."""

    def __init__(self, post: Post, watch: Watch) -> None:
        self._post, self._watch, self._limit_s = post, watch, post.orders.stalled_after_s
        self.program = Program(post, command_of(post.orders), os.environ)
        self.trained = self.stuck = False
        self._was_stuck, self._ended_at = False, math.inf

    def heartbeat(self) -> tuple[float, Heartbeat] | None:
        """Of this start, and not of an earlier one."""
        for age_s, beat in self._watch.heartbeats():
            if beat.learner == os.environ["FARFLUNG_LEARNER"] and age_s + beat.totals.elapsed_s < self.program.age_s:
                self.trained |= beat.mean_step_s > 0
                return age_s, beat
        return None

    def wait(self) -> Report | None:
        """Until the script has ended. Returns a report if it is not to be started again."""
        ask_at = look_at = 0.0
        grace_s = LEAVE_S
        try:
            while self.program.status is None and self._post.rest(0.2):
                if (now := time.monotonic()) >= ask_at:
                    ask_at = now + ASK_EVERY_S
                    if self._watch.dismissed():
                        return DISMISSED
                if now >= look_at:
                    look_at = now + min(LOOK_EVERY_S, self._limit_s / 4)
                    if self._outstays_the_run(now):
                        return Report("finished", f"the script was stopped {self._limit_s:.0f} s after the run's end")
                    if self._stays_stuck():
                        grace_s = ORPHANS_S
                        return None
            grace_s = grace_s if self._post.signalled else ORPHANS_S
            return STOPPED if self._post.signalled else None
        finally:
            self.program.stop(grace_s)

    def _outstays_the_run(self, now: float) -> bool:
        self._ended_at = min(self._ended_at, now) if self._watch.ended(finished=True) else math.inf
        return now - self._ended_at > self._limit_s

    def _stays_stuck(self) -> bool:
        """At two looks in a row, since the first after an outage finds an old heartbeat."""
        heard = self.heartbeat()
        stuck = heard is not None and is_stuck(heard[1], heard[0], self._limit_s)
        self.stuck, self._was_stuck = stuck and self._was_stuck, stuck
        return self.stuck


def train(post: Post) -> Report:
    watch, crashes = Watch(post, os.environ["FARFLUNG_REDIS"]), Crashes()
    watch.wait_for_run()
    while not post.signalled:
        if watch.ended():
            return FINISHED
        if watch.dismissed():
            return DISMISSED
        attempt = Attempt(post, watch)
        if report := attempt.wait():
            return report
        program, heard = attempt.program, attempt.heartbeat()
        age_s, preempted = program.age_s, heard is not None and heard[1].phase == PREEMPTED
        how = "took no step for too long" if attempt.stuck else "was preempted" if preempted else program.ending
        if watch.ended():
            return FINISHED
        if not (program.status or preempted or attempt.stuck):
            return Report("finished", "the script has ended by itself")
        wait_s = crashes.note(age_s, attempt.trained) if watch.wait_for_run() and not preempted else 1.0
        if crashes.in_a_row > post.orders.restarts:
            post.say("\n".join(["farflung: its last lines were:", *(f"  | {line}" for line in program.last_lines)]))
            last = next((line for line in reversed(program.last_lines) if "Error" in line or "error" in line), "")
            return Report("failed", f"given up after {crashes.in_a_row} quick crashes; it {how}. {last}")
        post.say(f"farflung: the script {how}, and is started again in {wait_s:.0f} s")
        post.rest(wait_s)
    return STOPPED
