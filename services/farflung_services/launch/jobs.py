"""The jobs that a fleet file asks for, in terms that every backend understands."""

import json
import os
import shlex
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from farflung.ledger.buses.address import PASSWORD, USER
from farflung.schema.errors import UsageError
from farflung.schema.wire import digest
from farflung.transport.redaction import SECRET_LOOKING
from farflung_services.launch import credentials, shell, store_access
from farflung_services.launch.fleet_file import FleetFile, Group, Services, Site
from farflung_services.launch.sizes import Size, size_of
from farflung_services.launch.spec import EVERYWHERE, LOOPBACK, JobSpec
from farflung_services.launch.state import State

SERVICES = "services"
AGENT = "farflung_services.launch.agent"
USUAL_PORTS = (6380, 8470)


@dataclass(frozen=True)
class Job:
    name: str
    site: Site
    spec: JobSpec
    env: dict[str, str]
    """Those whose values are known here. `expansions` sets the rest of the site's."""
    secrets: dict[str, str] = field(repr=False)
    inherited: dict[str, str] = field(repr=False)
    """This shell's variables, for a backend that passes them on. A change to them restarts nothing."""
    inherited_secrets: dict[str, str] = field(repr=False)
    gpus: str = "0"
    size: Size | None = None

    @property
    def spot(self) -> bool:
        return self.spec.spot

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    @property
    def digest(self) -> str:
        site = {key: getattr(self.site, key) for key in Site.model_fields}
        parts = (site, self.spec.model_dump(exclude={"ticket"}), self.env, self.secrets, self.gpus, self.size)
        return digest(json.dumps(parts, sort_keys=True, default=str).encode())

    @property
    def all_secrets(self) -> dict[str, str]:
        return self.inherited_secrets | self.secrets

    @property
    def expansions(self) -> str:
        """Shell lines that set the variables that depend on the job's machine."""
        variables = {name: value for name, value in self.site.env.items() if shell.expands(value)}
        return shell.exports(variables, expand=True)

    def with_ticket(self, ticket: str) -> "Job":
        return replace(self, spec=self.spec.model_copy(update={"ticket": ticket}))

    def agent(self, python: str) -> str:
        """The command line, for a shell. -P keeps modules in the working directory from shadowing ours."""
        spec = self.spec.model_copy(update={"secrets": tuple(sorted(self.all_secrets))})
        return f"{python} -P -m {AGENT} {shlex.quote(spec.model_dump_json(exclude_defaults=True))}"


def learner_names(name: str, group: Group) -> list[str]:
    return [f"{name}-{number}" for number in range(1, group.count + 1)]


def services_host(fleet: FleetFile) -> str:
    """Empty if the backend chooses."""
    if fleet.services.host or fleet.services.backend != "local":
        return fleet.services.host
    sites = (site for site in fleet.sites().values() if getattr(site, "count", 1))
    return LOOPBACK if fleet.redis or all(site.backend == "local" for site in sites) else socket.getfqdn()


def is_private(host: str) -> bool:
    return host in (LOOPBACK, "localhost")


class Jobs:
    """Reads the secrets that the file names from the environment. A dry run does not, and passes `warn` instead."""

    def __init__(self, fleet: FleetFile, store: str, warn: Callable[[str], None] | None = None) -> None:
        self._fleet, self._store, self._dry_run = fleet, store, warn is not None
        self._secrets = {
            key: {name: self._read(source, f"{key}.secrets") for name, source in site.secrets.items()}
            for key, site in fleet.sites().items()
        }
        self.redis = self._url(fleet.redis, "redis")
        self.learner_redis = self._url(fleet.learner_redis, "learner_redis") or self.redis
        named = {source for site in fleet.sites().values() for source in site.secrets.values()}
        self._withheld = {*named, fleet.redis, fleet.learner_redis}
        self._store_keys: dict[str, dict[str, str]] = {}
        for key, site in fleet.sites().items():
            if site.backend == "local" or store_access.is_named(site, store) or not getattr(site, "count", 1):
                continue
            role: store_access.StoreRole = "service" if isinstance(site, Services) else "learner"
            if warn is None and (keys := store_access.scoped_keys(store, role)):
                self._store_keys[key] = keys
            elif warn is None:
                raise store_access.missing(key, store, role)
            elif not store_access.own_endpoint(store):
                warn(f"warning: {store_access.missing(key, store, role)}")

    def _read(self, variable: str, key: str) -> str:
        value = os.environ.get(variable, "").strip()
        if not value and not self._dry_run:
            raise UsageError(f"{key} names the variable {variable}, which is not set; export it")
        return value

    def _url(self, address: str | None, key: str) -> str:
        if address is None:
            return ""
        return address if "://" in address else self._read(address, key)

    def _job(self, name: str, key: str, spec: JobSpec, secrets: dict[str, str], env: dict[str, str]) -> Job:
        site = self._fleet.sites()[key]
        is_operators = site.backend == "local" and not store_access.OPERATORS & {*site.secrets, *site.env}
        withheld = self._withheld - store_access.OPERATORS if is_operators else self._withheld | store_access.OPERATORS
        inherited: dict[str, str] = {}
        hidden = dict(self._store_keys.get(key, {}))
        for variable, value in os.environ.items():
            is_ours = variable.startswith("FARFLUNG_") and not variable.startswith("FARFLUNG_S3_")
            if variable in withheld or is_ours or (site.backend == "skypilot" and variable not in store_access.ADDRESS):
                continue
            (hidden if SECRET_LOOKING.search(variable) and variable.isidentifier() else inherited)[variable] = value
        plain = {variable: value for variable, value in site.env.items() if not shell.expands(value)}
        env = env | plain | {"FARFLUNG_STORE": self._store}
        size = size_of(self._fleet, site) if spec.role in ("services", "learner") else None
        return Job(name, site, spec, env, self._secrets[key] | secrets, inherited, hidden, size=size)

    def way_to_redis(self, state: State, user: str) -> tuple[dict[str, str], dict[str, str]]:
        """Secrets and variables. A fleet's own Redis is found through the bucket, so it may move."""
        if self._fleet.redis:
            return {"FARFLUNG_REDIS": self.learner_redis if user == "learner" else self.redis}, {}
        return {PASSWORD: state.credentials[credentials.password_of(user)]}, {USER: user}

    def services(self, state: State) -> Job:
        site, (redis_port, admin_port) = self._fleet.services, state.ports or USUAL_PORTS
        host = services_host(self._fleet)
        bind = LOOPBACK if is_private(host) else EVERYWHERE
        spec = JobSpec(
            role="services",
            synchronizers=site.synchronizers,
            host=host,
            bind=bind,
            redis_port=0 if self._fleet.redis else site.redis_port or redis_port,
            admin_port=site.admin_port or admin_port,
            admin_bind=LOOPBACK if site.backend == "skypilot" and not site.admin_port else bind,
        )
        secrets = state.credentials | ({"FARFLUNG_REDIS": self.redis} if self._fleet.redis else {})
        return self._job(SERVICES, "services", spec, secrets, {})

    def standby(self, name: str, state: State) -> Job:
        spec = JobSpec(role="services", synchronizers=self._fleet.standby[name].synchronizers)
        return self._job(f"standby-{name}", f"standby.{name}", spec, *self.way_to_redis(state, "service"))

    def of_group(self, name: str, state: State) -> list[Job]:
        key, group = self._fleet.groups()[name]
        spec = JobSpec(
            role="learner" if key.startswith("learners.") else "evaluator",
            command=group.command,
            nodes=group.nodes,
            ranks=group.ranks_per_node,
            restarts=group.restarts,
            stalled_after_s=group.stalled_after_s,
            spot=group.spot,
        )
        jobs = [self._in_group(name, learner, spec, state) for learner in learner_names(name, group)]
        require_gpu = {"FARFLUNG_REQUIRE_GPU": "1"} if group.gpu_count else {}
        return [replace(job, env=require_gpu | job.env, gpus=group.gpus) for job in jobs]

    def check(self, name: str, state: State) -> Job:
        """A Slurm partition may take no job without a GPU, so there it has one."""
        _, group = self._fleet.groups()[name]
        job = self._in_group(name, f"{name}-check", JobSpec(role="check", command=group.command), state)
        one_gpu = "".join(group.gpus.rpartition(":")[:2]) + "1"
        return replace(job, gpus=one_gpu) if group.backend == "slurm" and group.gpu_count else job

    def _in_group(self, name: str, job_name: str, spec: JobSpec, state: State) -> Job:
        key, group = self._fleet.groups()[name]
        secrets, env = self.way_to_redis(state, "learner")
        region = "".join(filter(str.isprintable, group.place or name))[:63]
        return self._job(job_name, key, spec, secrets, env | {"FARFLUNG_REGION": region, "FARFLUNG_LEARNER": job_name})
