"""The wide-area run against its targets, and against what `farflung plan` predicted."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from benchmarks.harness import goodput, print_table
from farflung.schema.records import Commit
from farflung_services.preflight.job import DAY_S, Job
from farflung_services.preflight.plan import Plan


@dataclass(frozen=True)
class Record:
    """Times are Unix seconds on this machine's clock."""

    began: float
    cut: float
    mended: float
    ended: float
    commits: Sequence[Commit]
    reports: Mapping[str, Mapping[str, Any]]

    def within(self, start: float, stop: float) -> list[Commit]:
        return [commit for commit in self.commits if start <= commit.time < stop]


def _merged(commit: Commit, name: str) -> bool:
    return any(entry.learner == name for entry in commit.merged)


def _returned(record: Record, name: str, fragments: Container[int]) -> float:
    later = record.within(record.mended, record.ended)
    return min((c.time for c in later if c.fragment in fragments and _merged(c, name)), default=math.inf)


def report(record: Record, slowest: str, job: Job, plan: Plan) -> bool:
    """Print the tables, and say whether every target is met."""
    interval_s = plan.sync_every * job.step_s
    returned = _returned(record, slowest, range(plan.fragments))
    # The return has a target of its own, so rounds count again from it, or from when that target runs out.
    counted_from = min(returned, record.mended + 2 * interval_s)
    outside = record.within(record.began, record.cut) + record.within(counted_from, record.ended)
    phases = list(pairwise((record.began, record.cut, record.mended, record.ended)))
    rows = [
        (
            name,
            *(f"{goodput(steps, *phase):.1%}" for phase in phases),
            f"{sum(_merged(commit, name) for commit in outside)} of {len(outside)}",
        )
        for name, steps in record.reports.items()
    ]
    title = (
        f"{job.parameters / 1e6:.1f}M parameters, H = {plan.sync_every}, P = {plan.fragments}, {job.step_s} s a step"
    )
    print_table(title, ("learner", "goodput before", "during the cut", "after", "in rounds outside the cut"), rows)
    worst = min(goodput(steps, *phase) for name, steps in record.reports.items() if name != slowest for phase in phases)
    share, back = fmean(_merged(commit, slowest) for commit in outside), (returned - record.mended) / interval_s
    targets = [
        ("the others' lowest goodput", "95% or more", f"{worst:.1%}", worst >= 0.95),
        (f"rounds outside the cut that merge {slowest}", "90% or more", f"{share:.1%}", share >= 0.9),
        (f"intervals until {slowest} is merged again", "2 or fewer", f"{back:.2f}", back <= 2),
    ]
    rows = [(*row, "met" if met else "MISSED") for *row, met in targets]
    caught_up = max(_returned(record, slowest, {index}) for index in range(plan.fragments))
    rows.append(
        ("intervals until it is merged in every fragment", "", f"{(caught_up - record.mended) / interval_s:.2f}", "")
    )
    rows.append(("commits during the cut", "", len(record.within(record.cut, record.mended)), ""))
    print_table("Targets", ("figure", "target", "measured", ""), rows)
    _compare(record, slowest, job, plan, [commit for commit in outside if _merged(commit, slowest)])
    return all(met for *_, met in targets)


def _compare(record: Record, slowest: str, job: Job, plan: Plan, full: Sequence[Commit]) -> None:
    if not full:
        return
    before = record.within(record.began, record.cut)
    chains = [[commit for commit in before if commit.fragment == index] for index in range(plan.fragments)]
    interval_s = fmean(later.time - earlier.time for chain in chains for earlier, later in pairwise(chain))
    up = fmean(entry.ref.size for commit in full for entry in commit.merged)
    down = fmean(commit.update.size for commit in full if commit.update)
    figures = {
        "interval, s": (plan.interval_s, interval_s),
        "call to the slowest answer, s": (plan.answer_s, median(commit.round_s for commit in full)),
        "contribution, MB": (plan.contribution_bytes / 1e6, up / 1e6),
        "update, MB": (plan.update_bytes / 1e6, down / 1e6),
        "download a day, GB": (
            plan.bytes_down_per_day / 1e9,
            job.learners * plan.fragments * down * DAY_S / interval_s / 1e9,
        ),
        "a learner's extra memory, MB": (plan.learner_memory_bytes / 1e6, record.reports[slowest]["extra_bytes"] / 1e6),
    }
    rows = [(name, f"{ours:.2f}", f"{real:.2f}", f"{ours / real:.2f}") for name, (ours, real) in figures.items()]
    print_table("The plan's prediction", ("figure", "predicted", "measured", "ratio"), rows)
