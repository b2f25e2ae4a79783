"""A fleet's jobs as they are now: finding, starting and ending them."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from farflung.ledger.buses.address import read_address
from farflung.ledger.channel import DISMISSALS, Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import ConflictError, FarflungError, UnavailableError
from farflung.transport.store.interface import QUICK
from farflung_services.launch.backends import BACKENDS
from farflung_services.launch.backends.interface import Activity, Backend
from farflung_services.launch.credentials import CERTIFICATE
from farflung_services.launch.jobs import SERVICES, Job
from farflung_services.launch.spec import LEAVE_S, Report, last_report
from farflung_services.launch.stage import Stage, read_stage
from farflung_services.launch.state import STATE_FILE, Home, Submission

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
        self._named = {"local", *backends}
        self._backends = {name: kind(home) for name, kind in BACKENDS.items()}
        self._schedulers: dict[str, str] = {}

    def backend(self, name: str) -> Backend:
        return self._backends[name]

    def in_use(self) -> list[str]:
        return sorted(self._named | {job.backend for job in self.home.state.jobs.values()})

    def live(self, backends: Iterable[str] | None = None) -> dict[str, Live]:
        found: dict[str, Live] = {}
        for backend in self.in_use() if backends is None else set(backends):
            self._require_same_scheduler(backend)
            found |= {name: Live(backend, activity) for name, activity in self._backends[backend].jobs().items()}
        return found

    def _require_same_scheduler(self, backend: str) -> None:
        """Login nodes and clusters share home folders, and so this fleet's, but do not see each other's jobs."""
        if backend not in self._schedulers:
            self._schedulers[backend] = self._backends[backend].scheduler()
        here = self._schedulers[backend]
        there = self.home.state.schedulers.get(backend, here)
        if there != here:
            raise ConflictError(
                f"the fleet's {backend} jobs were started on {there}, and this is {here}; run this command there, "
                f"or if that is gone for good, delete {self.home.folder / STATE_FILE} and run `farflung down`"
            )

    def submit(self, job: Job) -> None:
        state, backend, ticket = self.home.state, job.site.backend, secrets.token_hex(4)
        submission = Submission(
            role=job.spec.role, backend=backend, place=job.site.place, digest=job.digest, ticket=ticket, submitting=True
        )
        state.jobs[job.name] = submission
        state.schedulers[backend] = self._schedulers[backend]
        self.home.save()
        self._backends[backend].submit(job.with_ticket(ticket))
        submission.submitting = False
        self.home.save()

    def log(self, name: str, most_bytes: int | None = None) -> str:
        return self._backends[self.home.state.jobs[name].backend].log(name, most_bytes)

    def report(self, name: str) -> Report | None:
        return last_report(self.log(name, RECENT_BYTES), self.home.state.jobs[name].ticket)

    def follow_services(self) -> None:
        """They may have come back on another machine. Their Redis's address in the bucket says where."""
        state = self.home.state
        with suppress(FarflungError):
            now = urlsplit(read_address(Ledger.open(self.home.store, QUICK)) or "").hostname
            if now and state.credentials.get(CERTIFICATE, "?") in state.redis:
                was = urlsplit(state.redis).hostname
                state.redis, state.dashboard = (
                    url.replace(f"{was}:", f"{now}:", 1) for url in (state.redis, state.dashboard)
                )

    def end(self, jobs: dict[str, Live]) -> None:
        """Learners leave properly, and only then do the services go, which merge their last work."""
        learners = {name: job for name, job in jobs.items() if name != SERVICES}
        to_dismiss = {name: job for name, job in learners.items() if self._needs_notice(name, job)}
        self._cancel({name: job for name, job in learners.items() if name not in to_dismiss})
        if to_dismiss and self._dismiss(to_dismiss):
            self._wait(to_dismiss, LEAVE_S + 15)
        left = self._wait(learners, CANCEL_S, cancelling=True)
        if SERVICES in jobs:
            if jobs[SERVICES].activity == "running":
                self._await_end_checkpoint()
            left |= self._wait({SERVICES: jobs[SERVICES]}, CANCEL_S, cancelling=True)
        if left:
            raise UnavailableError(f"{', '.join(sorted(left))} did not end in time; run this command again")

    def _needs_notice(self, name: str, job: Live) -> bool:
        known = self.home.state.jobs.get(name)
        is_training = known is not None and known.role == "learner" and job.activity == "running"
        return is_training and self._backends[job.backend].cancels_abruptly

    def _await_end_checkpoint(self) -> None:
        """A run that has ended still needs its synchronizers, for its last rounds and its checkpoint."""
        deadline = time.monotonic() + CANCEL_S
        with suppress(FarflungError):  # the jobs must end even if the run is gone, or this machine cannot reach it
            ledger = Ledger.open(self.home.store, QUICK)
            if read_stage(ledger) == Stage.STOPPING:
                self.tell("waiting for the checkpoint of the run's end")
            while read_stage(ledger) == Stage.STOPPING:
                if time.monotonic() > deadline:
                    self.tell("warning: the run's end has no checkpoint; run `farflung sync` to have it pinned")
                    return
                time.sleep(1)

    def _dismiss(self, names: Collection[str]) -> bool:
        self.follow_services()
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

    def _wait(self, jobs: dict[str, Live], longest_s: float, cancelling: bool = False) -> dict[str, Live]:
        """Returns those that have not ended. Cancelling is repeated, since a request can fail or come too early."""
        deadline = time.monotonic() + longest_s
        while True:
            live = self.live(job.backend for job in jobs.values())
            jobs = {name: job for name, job in live.items() if name in jobs}
            if not jobs or time.monotonic() > deadline:
                return jobs
            if cancelling:
                self._cancel(jobs)
            self.rest(job.backend for job in jobs.values())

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
        state = self.home.state
        lost = [name for backend in state.schedulers for name in self._backends[backend].lost()]
        state.checked, state.credentials, state.schedulers = set(), {}, {}
        state.redis = state.dashboard = ""
        for submission in state.jobs.values():
            submission.submitting = False
        self.home.save()
        for file in self.home.folder.iterdir():
            if file.suffix in (".secrets", ".env", ".yaml"):
                file.unlink()
        if lost:
            raise FarflungError(
                f"the scheduler has lost track of {', '.join(lost)}, whose machines may still run; "
                f"look in the cloud's console for names that start with {self.home.prefix}"
            )
        return sorted(jobs)
