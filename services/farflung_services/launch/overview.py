"""`farflung fleet`: each job beside what the run says of its learner."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from farflung.schema.errors import FarflungError
from farflung_services.launch.fleet import Fleet, Live
from farflung_services.launch.jobs import SERVICES
from farflung_services.status.models import Status
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status

_ENDINGS = ("finished", "dismissed", "stopped", "failed", "passed")


@dataclass(frozen=True)
class JobStatus:
    name: str
    role: str
    backend: str
    place: str
    job: str
    """pending, running, ending or unknown; once it has ended, its agent's last word, or gone if there was none."""
    detail: str
    learner: str | None
    host: str
    tokens: int | None


def run_status(fleet: Fleet, with_redis: bool) -> Status | None:
    try:
        with closing(Observer.open(fleet.home.store, fleet.home.state.redis if with_redis else None)) as observer:
            return build_status(observer.observe())
    except FarflungError as error:
        fleet.tell(f"warning: {error}")
        return None


def overview(fleet: Fleet) -> tuple[Status | None, list[JobStatus]]:
    live: dict[str, Live] = {}
    silent = set()
    for backend in fleet.in_use():
        try:
            live |= fleet.live([backend])
        except FarflungError as error:
            fleet.tell(f"warning: {error}")
            silent.add(backend)
    fleet.follow_services()
    status, submissions = run_status(fleet, bool(live)), fleet.home.state.jobs
    learners = {learner.name: learner for learner in status.learners} if status else {}

    def describe(name: str) -> JobStatus:
        known, learner, detail = submissions[name], learners.get(name), ""
        job: str = "unknown"
        if name in live:
            job = live[name].activity
        elif known.backend not in silent:
            report = fleet.report(name)
            job, detail = report if report and report.state in _ENDINGS else ("gone", "")
        if learner is None:
            return JobStatus(name, known.role, known.backend, known.place, job, detail, None, "", None)
        detail = detail or learner.problem or learner.detail
        return JobStatus(
            name, known.role, known.backend, known.place, job, detail, learner.state, learner.host, learner.tokens
        )

    with ThreadPoolExecutor(8) as pool:
        jobs = pool.map(describe, sorted(submissions, key=lambda name: (name != SERVICES, len(name), name)))
        return status, [job for job in jobs if job.job != "passed"]
