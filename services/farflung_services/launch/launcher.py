"""`farflung launch`: making the jobs that exist the jobs that the file asks for."""

import time
from dataclasses import dataclass, field
from typing import Any

from farflung.ledger.ledger import Ledger
from farflung.schema.errors import ConflictError, FarflungError, NotFoundError, UnavailableError, UsageError
from farflung.schema.settings import parse_settings
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store
from farflung_services.admin.actions import Operator
from farflung_services.launch import credentials
from farflung_services.launch.fleet import RECENT_BYTES, Fleet, Live
from farflung_services.launch.fleet_file import FleetFile
from farflung_services.launch.jobs import SERVICES, USUAL_PORTS, Job, Jobs, is_private, learner_names
from farflung_services.launch.shell import exports
from farflung_services.launch.spec import Report, last_host
from farflung_services.launch.stage import Stage, read_stage
from farflung_services.local.bus import free_port
from farflung_services.status.observer import Observer

OPERATOR_FILE = "operator.env"
LAST_LINES = 12


@dataclass
class Outcome:
    started: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """Why each group or learner that has not started has not."""


class Launcher:
    def __init__(self, file: FleetFile, fleet: Fleet, author: str, dry_run: bool = False) -> None:
        self._file, self._fleet, self._home, self._author = file, fleet, fleet.home, author
        self._jobs, self._outcome = Jobs(file, fleet.home.store, fleet.tell if dry_run else None), Outcome()
        self._groups = file.groups()

    def wanted(self) -> list[Job]:
        """For a dry run, which asks no backend."""
        state = self._home.state.model_copy(update={"credentials": credentials.generate()})
        learners = (job for name in self._groups for job in self._jobs.of_group(name, state))
        return [
            self._jobs.services(state),
            *(self._jobs.standby(name, state) for name in self._file.standby),
            *learners,
        ]

    def launch(self, wait_s: float) -> Outcome:
        for key, site in self._file.sites().items():
            if site.backend in self._fleet.in_use():
                self._fleet.backend(site.backend).require(f'{key}.backend = "{site.backend}"')
        self._until = time.monotonic() + wait_s
        with self._home.locked():
            self._live = self._fleet.live()
            self._require_known_jobs()
            self._prepare_run()
            wanted = {SERVICES, *(f"standby-{name}" for name in self._file.standby)}
            for name, (_, group) in self._groups.items():
                wanted |= {f"{name}-check", *learner_names(name, group)}
            self._remove([name for name in self._home.state.jobs if name not in wanted])
            self._start_services()
            for name in self._file.standby:
                self._try(f"standby-{name}", [self._jobs.standby(name, self._home.state)])
            self._start_groups()
        return self._outcome

    def _require_known_jobs(self) -> None:
        """Without their record, healthy jobs would look changed, and be replaced."""
        unknown = sorted(self._live.keys() - self._home.state.jobs.keys())
        if unknown:
            raise ConflictError(
                f"this run has jobs that {self._home.folder} knows nothing of: {', '.join(unknown)}; "
                "launch from where they were started, or end them first with `farflung down`"
            )

    def _prepare_run(self) -> None:
        state, asked = self._home.state, self._file.settings
        store, settings = open_store(self._home.store, QUICK), parse_settings(asked)
        try:
            ledger = Ledger(store)
        except NotFoundError:
            ledger = Ledger.create(store, settings)
            state.run, state.settings = ledger.manifest.run, asked
        known = state.settings if state.run == ledger.manifest.run else {}
        changes: dict[str, Any] = {key: getattr(settings, key) for key in known if key not in asked}
        changes |= {"sync_every": "auto"} if "sync_every" in changes else {}
        changes |= {key: value for key, value in asked.items() if known.get(key) != value}
        if changes:
            observer = Observer(ledger, None)
            try:
                receipt = Operator(observer, self._author).set(changes)
                if receipt.changed:
                    self._fleet.tell(receipt.message.partition(";")[0])
            except UsageError as error:
                raise UsageError(f"settings: {error}") from None
            finally:
                observer.close()
        state.run, state.settings = ledger.manifest.run, asked
        self._home.save()
        if read_stage(ledger) >= Stage.FINISHED:
            raise ConflictError(
                f"the run in {ledger.store.url} has finished; raise settings.total_tokens to go on, or change store"
            )

    def _remove(self, names: list[str]) -> None:
        self._outcome.removed += sorted(name for name in names if name in self._live)
        self._end(names)
        for name in names:
            self._home.state.jobs.pop(name, None)
            (self._home.folder / f"{name}.secrets").unlink(missing_ok=True)
        self._home.save()

    def _end(self, names: list[str]) -> None:
        ending = {name: self._live.pop(name) for name in names if name in self._live}
        if ending:
            self._fleet.tell(f"ending {', '.join(sorted(ending))}")
            self._fleet.end(ending)

    def _is_current(self, job: Job) -> bool:
        known = self._home.state.jobs.get(job.name)
        lasts = job.name in self._live and self._live[job.name].activity != "ending"
        return lasts and known is not None and known.digest == job.digest

    def _ensure(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.name in self._live and self._live[job.name].activity == "unknown":
                raise UnavailableError(
                    f"{job.site.backend} cannot say whether {job.name} is running, so it was left alone; "
                    "launch again later, or end the fleet with `farflung down`"
                )
        self._end([job.name for job in jobs if not self._is_current(job)])
        for job in jobs:
            is_new = job.name not in self._live
            if is_new:
                self._fleet.tell(f"starting {job.name} on {job.site.backend} {job.site.place}".rstrip())
                self._fleet.submit(job)
                self._live[job.name] = Live(job.site.backend, "pending")
            if job.spec.role != "check":
                (self._outcome.started if is_new else self._outcome.kept).append(job.name)

    def _start_services(self) -> None:
        state, site = self._home.state, self._file.services
        state.credentials = state.credentials or credentials.generate()
        if site.backend == "local" and state.ports is None:
            state.ports = (_usual_or_free(USUAL_PORTS[0]), _usual_or_free(USUAL_PORTS[1]))
        job = self._jobs.services(state)
        was_ready = self._is_current(job) and bool(state.redis)
        state.redis = state.redis if was_ready else ""
        self._ensure([job])
        if not was_ready:
            self._await_services(job)
            spec, host = job.spec, last_host(self._fleet.log(SERVICES, RECENT_BYTES), state.jobs[SERVICES].ticket)
            state.redis = self._jobs.redis or credentials.redis_url(
                state.credentials, "service", f"{host}:{spec.redis_port}"
            )
            is_open = spec.admin_port in spec.open_ports
            state.dashboard = f"http{'s' * is_open}://{host}:{spec.admin_port}/" if is_open or is_private(host) else ""
        self._home.save()
        secrets, env = self._jobs.way_to_redis(state, "service")
        tokens = {name: state.credentials[name] for name in credentials.TOKENS}
        self._home.write(
            OPERATOR_FILE, exports({"FARFLUNG_STORE": state.store, "FARFLUNG_REDIS": ""} | secrets | env | tokens)
        )

    def _await_services(self, job: Job) -> None:
        while (report := self._verdict(job, "ready")) is None:
            self._fleet.rest([job.site.backend])
        if report.state != "ready":
            raise FarflungError(f"the services did not start: {report.detail}")
        self._warn(SERVICES, report)

    def _start_groups(self) -> None:
        """Each group starts once its own check has passed, so that one site's queue holds up no other."""
        state, waiting = self._home.state, {}
        for name, (_, group) in self._groups.items():
            check = self._jobs.check(name, state)
            needed = group.check and check.digest not in state.checked
            if not needed:
                self._try(name, self._jobs.of_group(name, state))
            elif self._try(name, [check]):
                waiting[name] = check
        while waiting:
            self._fleet.rest(check.site.backend for check in waiting.values())
            for name, check in list(waiting.items()):
                report = self._verdict(check, "passed")
                if report is None:
                    continue
                del waiting[name]
                if report.state != "passed":
                    self._outcome.failed[name] = f"its site's check failed: {report.detail}"
                    continue
                self._warn(name, report)
                state.checked.add(check.digest)
                self._home.save()
                self._try(name, self._jobs.of_group(name, state))

    def _try(self, group: str, jobs: list[Job]) -> bool:
        try:
            self._ensure(jobs)
        except FarflungError as error:
            self._outcome.failed[group] = str(error)
        return group not in self._outcome.failed

    def _warn(self, name: str, report: Report) -> None:
        if report.detail:
            self._fleet.tell(f"warning: {name}: {report.detail}")

    def _verdict(self, job: Job, hoped: str) -> Report | None:
        """None while there is hope."""
        live = self._fleet.live([job.site.backend]).get(job.name)  # before the log, which is then complete
        report = None if live and live.activity == "pending" else self._fleet.report(job.name)
        if report and report.state in (hoped, "failed"):
            return report
        if live is None:
            lines = self._fleet.log(job.name, 1 << 16).splitlines()[-LAST_LINES:]
            return Report("failed", "\n".join(["its job has ended, and the end of its log is:", *lines]))
        if time.monotonic() > self._until:
            return Report("failed", f"its job is still {live.activity}; launch again to wait on")
        return None


def _usual_or_free(port: int) -> int:
    try:
        return free_port(port)
    except OSError:
        return free_port()
