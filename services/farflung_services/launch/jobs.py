"""The jobs that a fleet file asks for, in terms that every backend understands."""

import os
import shlex
import socket
from dataclasses import dataclass, field, replace

from farflung.schema.errors import UsageError
from farflung.schema.wire import digest
from farflung_services.launch import credentials
from farflung_services.launch.fleet_file import FleetFile, Group, Site
from farflung_services.launch.orders import Orders
from farflung_services.launch.state import State

SERVICES = "services"
AGENT = "farflung_services.launch.agent"
LOOPBACK = "127.0.0.1"
USUAL_PORTS = (6380, 8470)
_STORE_ADDRESS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "FARFLUNG_S3_ENDPOINT")
_STORE_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_STORE_PROFILES = ("AWS_PROFILE", "FARFLUNG_S3_PROFILE")


@dataclass(frozen=True)
class Job:
    name: str
    site: Site
    orders: Orders
    env: dict[str, str]
    secrets: dict[str, str] = field(repr=False)
    inherited: dict[str, str] = field(repr=False)
    """This shell's variables, for a backend that passes them on. A change to them restarts nothing."""
    inherited_secrets: dict[str, str] = field(repr=False)
    gpus: str = "0"
    spot: bool = False

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    @property
    def digest(self) -> str:
        site = self.site.model_dump(include=set(Site.model_fields))
        parts = (site, self.orders.model_dump(exclude={"ticket"}), self.env, self.secrets, self.gpus, self.spot)
        return digest(repr(_sorted(parts)).encode())

    @property
    def all_secrets(self) -> dict[str, str]:
        return self.inherited_secrets | self.secrets

    def with_ticket(self, ticket: str) -> "Job":
        return replace(self, orders=self.orders.model_copy(update={"ticket": ticket}))

    def agent(self, python: str) -> str:
        """The command line, for a shell. -P keeps modules in the working directory from shadowing ours."""
        orders = self.orders.model_copy(update={"secrets": tuple(sorted(self.all_secrets))})
        return f"{python} -P -m {AGENT} {shlex.quote(orders.model_dump_json(exclude_defaults=True))}"


def _sorted(value: object) -> object:
    if isinstance(value, dict):
        return sorted((key, _sorted(item)) for key, item in value.items())
    return [_sorted(item) for item in value] if isinstance(value, tuple) else value


def exports(variables: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def services_host(fleet: FleetFile) -> str:
    """Empty if the backend chooses."""
    if fleet.services.host or fleet.services.backend == "skypilot":
        return fleet.services.host
    here = fleet.redis or all(group.backend == "local" for group in fleet.learners.values())
    return LOOPBACK if here else socket.getfqdn()


def is_private(host: str) -> bool:
    return host in (LOOPBACK, "localhost")


class Jobs:
    """Reads the secrets that the file names from the environment, unless this is a `dry_run`."""

    def __init__(self, fleet: FleetFile, store: str, dry_run: bool = False) -> None:
        self._fleet, self._store, self._dry_run = fleet, store, dry_run
        self._secrets = {
            key: {name: self._read(source, f"{key}.secrets") for name, source in site.secrets.items()}
            for key, site in fleet.sites().items()
        }
        self.redis = self._url(fleet.redis, "redis")
        self.learner_redis = self._url(fleet.learner_redis, "learner_redis") or self.redis
        named = {source for site in fleet.sites().values() for source in site.secrets.values()}
        self._withheld = {*named, fleet.redis, fleet.learner_redis, *_STORE_KEYS}

    def _read(self, variable: str, key: str) -> str:
        if not (value := os.environ.get(variable, "").strip()) and not self._dry_run:
            raise UsageError(f"{key} names the variable {variable}, which is not set; export it")
        return value

    def _url(self, address: str | None, key: str) -> str:
        return "" if address is None else address if "://" in address else self._read(address, key)

    def _job(self, name: str, key: str, site: Site, orders: Orders, secrets: dict[str, str]) -> Job:
        own, remote = self._secrets[key], site.backend == "skypilot"
        has_identity = bool({*_STORE_KEYS, *_STORE_PROFILES} & {*own, *site.env})
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in self._withheld
            and (name.startswith("FARFLUNG_S3_") or not name.startswith("FARFLUNG_"))
            and not (has_identity and name in _STORE_PROFILES)
            and (name in _STORE_ADDRESS or not remote)
        }
        keys = {name: os.environ[name] for name in _STORE_KEYS if name in os.environ and not (has_identity or remote)}
        return Job(name, site, orders, site.env | {"FARFLUNG_STORE": self._store}, own | secrets, inherited, keys)

    def services(self, state: State) -> Job:
        site, (redis_port, admin_port) = self._fleet.services, state.ports or USUAL_PORTS
        orders = Orders(
            role="services",
            synchronizers=site.synchronizers,
            bind=LOOPBACK if is_private(services_host(self._fleet)) else "0.0.0.0",
            redis_port=0 if self._fleet.redis else site.redis_port or redis_port,
            admin_port=site.admin_port or admin_port,
        )
        secrets = state.credentials | ({"FARFLUNG_REDIS": self.redis} if self._fleet.redis else {})
        return self._job(SERVICES, "services", site, orders, secrets)

    def learners(self, name: str, state: State, address: str) -> list[Job]:
        group = self._fleet.learners[name]
        orders = Orders(
            role="learner",
            command=group.command,
            nodes=group.nodes,
            ranks=group.ranks_per_node,
            restarts=group.restarts,
            stalled_after_s=group.stalled_after_s,
        )
        job = replace(self._of_group(name, group, orders, state, address), gpus=group.gpus, spot=group.spot)
        region = "".join(filter(str.isprintable, group.place or name))[:63]
        env = {"FARFLUNG_REGION": region} | ({"FARFLUNG_REQUIRE_GPU": "1"} if group.gpu_count else {}) | job.env
        names = [f"{name}-{number}" for number in range(1, group.count + 1)]
        return [replace(job, name=name, env=env | {"FARFLUNG_LEARNER": name}) for name in names]

    def check(self, name: str, state: State, address: str) -> Job:
        group = self._fleet.learners[name]
        return self._of_group(name, group, Orders(role="check", command=group.command[:1]), state, address)

    def _of_group(self, name: str, group: Group, orders: Orders, state: State, address: str) -> Job:
        url = self.learner_redis if self._fleet.redis else credentials.redis_url(state.credentials, "learner", address)
        return self._job(f"{name}-check", f"learners.{name}", group, orders, {"FARFLUNG_REDIS": url})
