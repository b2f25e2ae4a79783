"""fleet.toml: what it may say, and the messages for what it may not."""

import difflib
import os
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from farflung.schema.errors import UsageError
from farflung.schema.parsing import parse_count, parse_toml, tidy
from farflung.schema.settings import parse_settings
from farflung.schema.wire import check_name
from farflung.transport.redaction import SECRET_LOOKING, redact
from farflung.transport.urls import store_address
from farflung_services.launch import shell
from farflung_services.preflight.job import Job as PlanJob

BackendName = Literal["local", "slurm", "skypilot"]
REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_OURS = {"FARFLUNG_STORE", "FARFLUNG_REDIS", "FARFLUNG_LEARNER", "FARFLUNG_JOB"}
_LEADING_COMMENTS = re.compile(r"\A\s*(#.*\s*)*")
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_TABLES_OF_SITES = ("standby", "learners", "evaluators")
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "srun", "mpirun", "axolotl", "llamafactory-cli", "trl"}


def _number(value: Any, whole: bool = True) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    try:
        return tidy("the number", value, whole)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _command(command: Any) -> str:
    """As text for bash. The words of a list are quoted, so nothing in them is expanded."""
    if isinstance(command, list) and command and all(isinstance(word, str | int | float) for word in command):
        return shlex.join(map(_text, command))
    if not isinstance(command, str):
        raise ValueError("it must be text, or a list of words")
    text = _LEADING_COMMENTS.sub("", command).rstrip()
    shell.check_command(text)
    return text


def _written_out(path: str) -> str:
    """For a path that this machine must know, and not only the job's."""
    path = os.path.expanduser(path)
    if "$" in path or path.startswith("~"):
        raise ValueError("variables are not expanded here, nor is an unknown user's ~; write the path out")
    return path


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _printable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a null character")
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has only letters, digits and '_'")
    if name in _OURS:
        raise ValueError("launch sets this variable itself")
    return name


def _public(name: str) -> str:
    if SECRET_LOOKING.search(name):
        raise ValueError(f'`env` is visible to others; export it, and write secrets = ["{name}"]')
    return name


def _reference(text: str) -> str:
    """The name of the variable."""
    found = REFERENCE.fullmatch(text.strip())
    if not found:
        raise ValueError('a secret does not belong in the file; export it, and write "$THE_VARIABLE" here')
    return found[1] or found[2]


def _address(text: str) -> str:
    return text.strip() if "://" in text and redact(text.strip()) == text.strip() else _reference(text)


def _named(secrets: Any) -> Any:
    names = [secrets] if isinstance(secrets, str) else secrets
    return {str(name): f"${name}" for name in names} if isinstance(names, list) else secrets


def _gpus(value: Any) -> Any:
    text = str(_text(value)).strip()
    if not re.fullmatch(r"\d{1,3}|[A-Za-z0-9][\w.-]*:[1-9]\d{0,2}", text):
        raise ValueError('it must be the number on each node, such as 8, or a kind and a number, such as "H100:8"')
    return text


def _flag(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_text), AfterValidator(_printable)]
Label = Annotated[Text, AfterValidator(str.strip)]
Location = Annotated[Text, AfterValidator(_written_out)]
Expanding = Annotated[Text, AfterValidator(shell.check_variables)]
Whole = Annotated[int, BeforeValidator(_number)]
Port = Annotated[Whole, Field(ge=1, le=65535)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Variable = Annotated[str, AfterValidator(_variable)]
Address = Annotated[str, AfterValidator(_address)]
"""A URL without a password, or else the name of the variable that holds one."""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class Site(Table):
    """Where a job runs, and what it finds there."""

    backend: Annotated[BackendName, BeforeValidator(partial(tidy, "backend", whole=False))] = "local"
    place: Label = ""
    setup: Text = ""
    workdir: Location = "."
    python: Annotated[Expanding, AfterValidator(str.strip)] = ""
    env: dict[Annotated[Variable, AfterValidator(_public)], Expanding] = {}
    secrets: Annotated[dict[Variable, Annotated[str, AfterValidator(_reference)]], BeforeValidator(_named)] = {}
    """The job's variables, each with the name of the variable here that holds its value."""
    options: dict[str, Any] = {}
    identity: Annotated[Label, Field(pattern=r"^[\w.@:/+-]*$")] = ""
    """The machine's own, through which it reaches the store."""
    file_mounts: dict[Text, Any] = {}


class Services(Site):
    host: Annotated[Label, Field(pattern=r"^[\w.-]*$")] = ""
    synchronizers: Annotated[Whole, Field(ge=1, le=64)] = 1
    redis_port: Port | None = None
    admin_port: Port | None = None


class Group(Site):
    command: Annotated[Text, BeforeValidator(_command)]
    count: Annotated[Whole, Field(ge=0, le=10_000)] = 1
    nodes: Annotated[Whole, Field(ge=1, le=10_000)] = 1
    gpus: Annotated[str, BeforeValidator(_gpus)] = "0"
    ranks: Annotated[Whole, Field(ge=1, le=1024)] | None = None
    spot: Flag = False
    check: Flag = True
    restarts: Annotated[Whole, Field(ge=0, le=1000)] = 4
    stalled_after_s: Annotated[float, BeforeValidator(partial(_number, whole=False)), Field(ge=1)] = 900.0

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    @property
    def starts_its_ranks(self) -> bool:
        program, *arguments = [word.strip("'\"") for word in _WORD.findall(self.command)]
        return Path(program).name in _LAUNCHERS or "torch.distributed.run" in arguments[:2]

    @property
    def ranks_per_node(self) -> int:
        return self.ranks or (1 if self.starts_its_ranks else max(1, self.gpu_count))


class FleetFile(Table):
    store: Annotated[Label, Field(min_length=1), AfterValidator(_written_out)]
    redis: Address | None = None
    learner_redis: Address | None = None
    settings: dict[str, Any] = {}
    services: Services = Services()
    standby: dict[str, Services] = {}
    learners: dict[str, Group] = {}
    evaluators: dict[str, Group] = {}
    plan: dict[str, Any] = {}

    def sites(self) -> dict[str, Site]:
        """By their keys in the file."""
        return {"services": self.services} | {
            f"{kind}.{name}": site for kind in _TABLES_OF_SITES for name, site in getattr(self, kind).items()
        }

    def groups(self) -> dict[str, tuple[str, Group]]:
        """Those that have jobs, by name, each with its key."""
        sites = self.sites().items()
        return {key.partition(".")[2]: (key, site) for key, site in sites if isinstance(site, Group) and site.count}

    def plan_job(self, group: Group | None = None) -> PlanJob | None:
        """For the learners of this group, or of the largest."""
        if not self.plan:
            return None
        largest = group or max(self.learners.values(), key=lambda one: one.nodes * one.ranks_per_node, default=None)
        values: dict[str, Any] = {"learners": max(1, sum(group.count for group in self.learners.values()))}
        values |= {"ranks": largest.nodes * largest.ranks_per_node, "nodes": largest.nodes} if largest else {}
        values["synchronizers"] = sum(site.synchronizers for site in (self.services, *self.standby.values()))
        known = PlanJob.__dataclass_fields__
        for key, value in self.plan.items():
            if key not in known:
                raise UsageError(f"plan.{key} is unknown; did you mean {_nearest(key, list(known))}?")
            if known[key].type in (int, int | None):
                values[key] = parse_count(f"plan.{key}", value)
                continue
            try:
                values[key] = float(str(value))
            except ValueError:
                raise UsageError(f"plan.{key} must be a number") from None
        for key in ("parameters", "step_s", "link_mbps"):
            if key not in values:
                raise UsageError(f"plan.{key} is missing")
        try:
            return PlanJob(**values)
        except UsageError as error:
            as_key = re.sub(r"--([a-z-]+)", lambda flag: "plan." + flag[1].replace("-", "_"), str(error))
            raise UsageError(as_key) from None


def read_fleet_file(path: Path) -> FleetFile:
    """With its relative paths made absolute, from the file's own folder."""
    try:
        values = parse_toml(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        fleet = _located(FleetFile.model_validate(values), path.absolute().parent)
        _check(fleet)
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return fleet


def _located(fleet: FleetFile, folder: Path) -> FleetFile:
    def absolute(path: str) -> str:
        return str((folder / path).resolve())

    def placed(site: Site) -> Site:
        mounts = {
            target: absolute(os.path.expanduser(source)) if isinstance(source, str) and "://" not in source else source
            for target, source in site.file_mounts.items()
        }
        return site.model_copy(update={"workdir": absolute(site.workdir), "file_mounts": mounts})

    store = fleet.store if "://" in fleet.store else absolute(fleet.store)
    tables = {kind: {name: placed(site) for name, site in getattr(fleet, kind).items()} for kind in _TABLES_OF_SITES}
    return fleet.model_copy(update={"store": store, "services": placed(fleet.services)} | tables)


def _nearest(key: str, known: list[str]) -> str:
    return difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]


def _explain(failure: ValidationError) -> str:
    error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")  # a typo also leaves a gap
    place = [str(part) for part in error["loc"] if part != "[key]"]
    key = ".".join(place)
    if error["type"] == "extra_forbidden":
        table = FleetFile if len(place) == 1 else Services if place[0] in ("services", "standby") else Group
        if len(place) > 1 and place[-1] in FleetFile.model_fields:
            return f"{key} belongs at the top of the file, above the first [table]"
        return f"{key} is unknown; did you mean {_nearest(place[-1], list(table.model_fields))}?"
    if error["type"] == "missing":
        return f"{key} is missing"
    if place[0] in _TABLES_OF_SITES and error["type"] in ("dict_type", "model_type") and len(place) < 3:
        return f"{key} is not a group; give each group a table with its name, such as [{place[0]}.europe]"
    return f"{key} is wrong: {error['msg'].removeprefix('Value error, ').replace('Input should', 'it must')}"


def _check(fleet: FleetFile) -> None:
    store_address(fleet.store)
    try:
        settings = parse_settings(fleet.settings)
    except UsageError as error:
        raise UsageError(f"settings: {error}") from None
    fleet.plan_job()
    if settings.single_synchronizer and (fleet.services.synchronizers > 1 or fleet.standby):
        raise UsageError(
            "services.synchronizers must be 1, with no standby, since settings.single_synchronizer is true"
        )
    if fleet.learner_redis and not fleet.redis:
        raise UsageError("learner_redis needs redis too; leave both out, and launch starts a Redis")
    for key, site in fleet.sites().items():
        _check_site(key, site, fleet)
        if isinstance(site, Group):
            _check_group(key, site)
    for name in fleet.standby:
        check_name(f"standby-{name}", "job name")
    if twice := sorted(fleet.learners.keys() & fleet.evaluators.keys()):
        raise UsageError(f"evaluators.{twice[0]} has the name of a group of learners; give it another")
    services, backends = fleet.services, {group.backend for group in fleet.learners.values() if group.count}
    if services.backend == "skypilot" and services.host:
        raise UsageError("services.host is for SkyPilot to choose; leave it out")
    if services.backend == "local" and "skypilot" in backends and not (services.host or fleet.redis):
        raise UsageError("services.host is missing; give the name by which the clouds reach this machine")


def _check_site(key: str, site: Site, fleet: FleetFile) -> None:
    if site.backend != "slurm" and not Path(site.workdir).is_dir():
        raise UsageError(f"{key}.workdir is not a folder: {site.workdir}")
    if site.backend == "local" and site.options:
        raise UsageError(f"{key}.options is for Slurm and SkyPilot; the backend local has none")
    if site.backend == "skypilot" and "$" in site.workdir:
        raise UsageError(f"{key}.workdir holds a '$', which SkyPilot would expand; rename the folder")
    if site.backend == "skypilot" and not re.match("(?i)(s3|gs|az)://", fleet.store):
        raise UsageError(f"store is a directory, which the machines of {key} cannot reach; give a bucket")
    if site.file_mounts and site.backend != "skypilot":
        raise UsageError(f"{key}.file_mounts is for SkyPilot; here the job sees this machine's files, or use `setup`")
    for source in site.file_mounts.values():
        if isinstance(source, str) and "://" not in source and not Path(source).exists():
            raise UsageError(f"{key}.file_mounts names {source}, which does not exist")
    if site.backend == "slurm":
        _check_sbatch_options(key, site.options)


def _check_sbatch_options(key: str, options: dict[str, Any]) -> None:
    for option, value in options.items():
        if option.startswith("cluster") and not option.endswith("constraint"):
            raise UsageError(f"{key}.options.{option} would hide the jobs from `down`; export SLURM_CLUSTERS instead")
        if not re.fullmatch(r"[a-z][a-z_-]*", option) or not isinstance(value, str | int | float):
            raise UsageError(f'{key}.options.{option} must be a long option of sbatch, such as time = "2-0"')


def _check_group(key: str, group: Group) -> None:
    name = key.partition(".")[2]
    try:
        check_name(f"{name}-{group.count}", "learner name")
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None
    if group.backend == "local" and group.nodes > 1:
        raise UsageError(f"{key}.nodes must be 1, since the backend local has one machine")
    if group.starts_its_ranks and group.nodes * group.ranks_per_node > 1:
        raise UsageError(f"{key}.command starts ranks, which launch does itself; give one rank's: python train.py")
    if group.backend == "skypilot" and group.gpu_count and ":" not in group.gpus:
        raise UsageError(f'{key}.gpus must name their kind for SkyPilot, such as "H100:{group.gpus}"')
    if group.spot and group.backend != "skypilot":
        raise UsageError(f"{key}.spot is for SkyPilot; on Slurm, choose a preemptible partition as the place")
