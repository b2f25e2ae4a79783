"""A fleet's jobs as they are now: finding, starting and ending them."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from farflung.ledger.channel import DISMISSALS, Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import FarflungError, UnavailableError
from farflung.transport.store.interface import QUICK
from farflung_services.launch.backends import BACKENDS
from farflung_services.launch.backends.interface import Activity, Backend
from farflung_services.launch.jobs import SERVICES, Job
from farflung_services.launch.orders import LEAVE_S, Report, last_report
from farflung_services.launch.state import Home, Submission

CANCEL_S = 600.0
RECENT_BYTES = 256 << 10
Tell = Callable[[str], None]


class Live(NamedTuple):
    backend: str
    activity: Activity


class Fleet:
    def __init__(self, home: Home, tell: Tell, backends: Iterable[str] = ()) -> None:
        """It looks for jobs in `backends`, and in those to which it remembers submitting one."""
        self.home, self.tell = home, tell
        self._named, self._backends = {"local", *backends}, {name: kind(home) for name, kind in BACKENDS.items()}

    def backend(self, name: str) -> Backend:
        return self._backends[name]

    def in_use(self) -> list[str]:
        return sorted(self._named | {job.backend for job in self.home.state.jobs.values()})

    def live(self, backends: Iterable[str] | None = None) -> dict[str, Live]:
        return {
            name: Live(backend, activity)
            for backend in (self.in_use() if backends is None else set(backends))
            for name, activity in self._backends[backend].jobs().items()
        }

    def submit(self, job: Job) -> None:
        site, ticket = job.site, secrets.token_hex(4)
        self.home.state.jobs[job.name] = Submission(
            role=job.orders.role, backend=site.backend, place=site.place, digest=job.digest, ticket=ticket
        )
        self.home.save()
        self._backends[site.backend].submit(job.with_ticket(ticket))

    def log(self, name: str, most_bytes: int | None = None) -> str:
        return self._backends[self.home.state.jobs[name].backend].log(name, most_bytes)

    def report(self, name: str) -> Report | None:
        return last_report(self.log(name, RECENT_BYTES), self.home.state.jobs[name].ticket)

    def end(self, jobs: dict[str, Live]) -> None:
        """Learners leave properly, and only then do the services go, which merge their last work."""
        learners = {name: job for name, job in jobs.items() if name != SERVICES}
        hurried = {
            name: job
            for name, job in learners.items()
            if job.activity == "running" and self._backends[job.backend].hurries and self._is_learner(name)
        }
        self._cancel({name: job for name, job in learners.items() if name not in hurried})
        if hurried and self._dismiss(hurried):
            hurried = self._wait(hurried, LEAVE_S + 15)
        self._cancel(hurried)
        left = self._wait(learners, CANCEL_S)
        if SERVICES in jobs:
            self._cancel({SERVICES: jobs[SERVICES]})
            left |= self._wait({SERVICES: jobs[SERVICES]}, CANCEL_S)
        if left:
            raise UnavailableError(f"{', '.join(sorted(left))} did not end in time; run this command again")

    def _is_learner(self, name: str) -> bool:
        return name in self.home.state.jobs and self.home.state.jobs[name].role == "learner"

    def _dismiss(self, names: Collection[str]) -> bool:
        with suppress(FarflungError):  # this machine may have no way to Redis
            channel = Channel.open(self.home.state.redis, Ledger.open(self.home.store, QUICK))
            with closing(channel.bus):
                for name in names:
                    channel.bus.post(DISMISSALS, self.home.state.jobs[name].ticket, b"")
                return True
        return False

    def _cancel(self, jobs: dict[str, Live]) -> None:
        for backend in {job.backend for job in jobs.values()}:
            self._backends[backend].cancel([name for name, job in jobs.items() if job.backend == backend])

    def _wait(self, jobs: dict[str, Live], longest_s: float) -> dict[str, Live]:
        """Returns those that have not ended."""
        until = time.monotonic() + longest_s
        while jobs := {
            name: job for name, job in self.live(job.backend for job in jobs.values()).items() if name in jobs
        }:
            if time.monotonic() > until:
                break
            self.rest(job.backend for job in jobs.values())
        return jobs

    def rest(self, backends: Iterable[str]) -> None:
        time.sleep(max(self._backends[backend].poll_s for backend in backends))

    def down(self) -> list[str]:
        """Returns the jobs that it has ended. One backend that does not answer keeps no other's jobs alive."""
        jobs: dict[str, Live] = {}
        failures = []
        for backend in self.in_use():
            try:
                jobs |= self.live([backend])
            except FarflungError as error:
                failures.append(f"the jobs on {backend} may still run, since {error}")
        if jobs:
            self.tell(f"ending {', '.join(sorted(jobs))}")
        self.end(jobs)
        if failures:
            raise UnavailableError("; ".join(failures))
        self.home.state.checked, self.home.state.credentials, self.home.state.redis = set(), {}, ""
        self.home.state.dashboard = ""
        self.home.save()
        for file in [
            *self.home.folder.glob("*.secrets"),
            *self.home.folder.glob("*.env"),
            *self.home.folder.glob("*.yaml"),
        ]:
            file.unlink()
        return sorted(jobs)
