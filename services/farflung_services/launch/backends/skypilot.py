"""Jobs in the clouds and on Kubernetes, through SkyPilot's command line.

Each is a managed job, which SkyPilot starts again on another machine if its own is lost.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from farflung.schema.errors import UnavailableError
from farflung_services.launch import shell
from farflung_services.launch.backends.interface import Activity, Backend, call
from farflung_services.launch.backends.skypilot_server import private_server
from farflung_services.launch.jobs import Job
from farflung_services.launch.spec import TERMINATED
from farflung_services.launch.wheel import wheel_name, write_wheel

WHEELS, ENVIRONMENT = "~/.farflung-wheel", "~/.farflung-env"
SERVICES_IMAGE = "docker:debian:12"
"""The clouds' own images have a Redis older than 7."""
USUAL_DISK_GB = 256
CLOUDS = ("aws", "gcp", "azure", "kubernetes", "oci")
"""Those whose credential files SkyPilot can be told not to upload."""
_EXTRAS = {"gs": "'[gcs]'", "az": "'[azure]'"}
_ENDED = ("SUCCEEDED", "CANCELLED", "FAILED")
_ACTIVITIES: dict[str, Activity] = {"RUNNING": "running", "WINDING_DOWN": "ending", "CANCELLING": "ending"}
_LOST = "FAILED_CONTROLLER"
_LAUNCH = "sky.jobs.launch"
_NO_CONTROLLER = "No in-progress managed jobs"
_NEW_ENVIRONMENT = f"""\
export PATH="$PATH:$HOME/.local/bin"
uv venv --quiet --allow-existing --seed --python 3.12 {ENVIRONMENT}
"""
_REDIS = "command -v redis-server || { sudo apt-get update && sudo apt-get install --yes redis-server; }\n"
_TORCH = (
    """torch=$({python} -c 'import importlib.metadata as m; print(m.version("torch"))' 2>/dev/null || echo {ours})\n"""
)


class _Managed(NamedTuple):
    id: int
    name: str
    status: str


def _recovery(given: Any) -> dict[str, Any]:
    """The user's own, which may be a strategy's name, and our exit status for a preemption."""
    recovery = {"strategy": given} if isinstance(given, str) else dict(given or {})
    codes = recovery.get("recover_on_exit_codes", [])
    return recovery | {"recover_on_exit_codes": [*{*(codes if isinstance(codes, list) else [codes]), TERMINATED}]}


def _identities(job: Job) -> list[str]:
    """A task may not set these for every cloud, so they go on the command line."""
    own = job.site.place.partition("/")[0].lower().replace("k8s", "kubernetes")
    chosen = {cloud: (cloud == own and job.site.identity) or "NO_UPLOAD" for cloud in CLOUDS}
    return [f"--config={cloud}.remote_identity={identity}" for cloud, identity in chosen.items()]


class SkyPilot(Backend):
    programs = ("sky",)
    poll_s = 10.0
    _server = ""

    def scheduler(self) -> str:
        self._server = self._server or private_server()
        return self._server

    def _resources(self, job: Job) -> dict[str, Any]:
        site, spec, options = job.site, job.spec, job.site.options
        resources: dict[str, Any] = {"infra": site.place} if site.place else {}
        if spec.role == "check":
            large = ("accelerators", "instance_type", "cpus", "memory", "network_tier", "use_spot")
            return resources | {key: value for key, value in options.items() if key not in large} | {"cpus": "2+"}
        if spec.role == "services":
            resources |= {"cpus": "4+"} | ({"image_id": SERVICES_IMAGE} if spec.redis_port else {})
            resources |= {"ports": spec.open_ports} if spec.open_ports else {}
        if job.size:
            resources["disk_size"] = USUAL_DISK_GB + job.size.disk_gb
        if job.size and "instance_type" not in options:
            resources |= {"cpus": f"{job.size.cores}+", "memory": f"{job.size.memory_gb}+"}
        resources |= {"accelerators": job.gpus} if job.gpu_count else {}
        return resources | {"use_spot": job.spot} | options | {"job_recovery": _recovery(options.get("job_recovery"))}

    def task(self, job: Job) -> dict[str, Any]:
        """With the secrets' names alone. `setup` and `run` get a shell each, so both enter the environment.

        Farflung is installed after the user's `setup`, and beside whichever PyTorch that has left.
        """
        site, role = job.site, job.spec.role
        python = shell.expanding_word(site.python or "python")
        enter = shell.put_on_path(site.python) if site.python else f". {ENVIRONMENT}/bin/activate\n"
        enter += job.expansions
        wheel, extras = f"{WHEELS}/{wheel_name()}", _EXTRAS.get(self.home.store.partition("://")[0], "")
        setup = f"set -e\n{_REDIS * bool(job.spec.redis_port)}{'' if site.python else _NEW_ENVIRONMENT}{enter}"
        setup += f"{site.setup.strip()}\n{_TORCH.format(python=python, ours=version('torch').partition('+')[0])}"
        setup += f'{f"{python} -m" if site.python else "uv"} pip install --quiet {wheel}{extras} "torch==$torch"\n'
        if site.python:  # pip would keep other code that has the same version number
            setup += f"{python} -m pip install --quiet --force-reinstall --no-deps {wheel}\n"
        mounts = {} if role == "check" else site.file_mounts
        return {
            "name": self.home.prefix + job.name,
            "num_nodes": job.spec.nodes,
            "resources": self._resources(job),
            **({"workdir": site.workdir} if role != "services" or site.setup else {}),
            "file_mounts": mounts | {wheel: str(self.home.folder / wheel_name())},
            "envs": job.inherited | job.env,
            "secrets": dict.fromkeys(job.all_secrets, "[secret]"),
            "setup": setup,
            "run": f"set -e\n{enter}exec {job.agent(python)}\n",
        }

    def describe(self, job: Job) -> str:
        return _yaml(self.task(job))

    @cached_property
    def _wheel(self) -> Path:
        path = self.home.folder / wheel_name()
        write_wheel(path)
        return path

    def submit(self, job: Job) -> None:
        """The secrets go by a file, since in SkyPilot's environment a learner's keys would replace the user's own."""
        file = self._wheel.with_name(f"{job.name}.yaml")
        self.home.write(file.name, _yaml(self.task(job) | {"secrets": job.all_secrets}))
        try:
            options = ("--name", self.home.prefix + job.name, *_identities(job), "--detach-run", "--yes")
            self._sky("jobs", "launch", *options, str(file))
        finally:
            file.unlink()

    def _sky(self, *words: str, check: bool = True) -> str:
        self.scheduler()  # which refuses a server that is not safe
        return call(["sky", *words], check=check)

    def _records(self, *words: str) -> Any:
        """SkyPilot may print news of its server first."""
        printed = self._sky(*words, "--output", "json")
        start = re.search(r"^[\[{][\]}]?$", printed, re.MULTILINE)
        if not start:
            raise UnavailableError(f"`sky {' '.join(words)}` printed no JSON; install SkyPilot 0.14 or later")
        return json.JSONDecoder().raw_decode(printed, start.start())[0]

    def _managed(self, *options: str) -> list[_Managed]:
        """The fleet's managed jobs, oldest first."""
        try:
            records = self._records("jobs", "queue", "--all", *options)
        except UnavailableError as error:
            if _NO_CONTROLLER not in str(error):
                raise
            return []
        prefix = self.home.prefix
        ours = [record for record in records if (record["job_name"] or "").startswith(prefix)]
        return sorted(_Managed(job["job_id"], job["job_name"].removeprefix(prefix), job["status"]) for job in ours)

    def _live(self) -> list[_Managed]:
        return [job for job in self._managed() if not job.status.startswith(_ENDED)]

    def _on_their_way(self) -> list[str]:
        """The server carries a launch out even if its client is interrupted, and lists the job only later."""
        jobs = self.home.state.jobs
        names = [name for name, job in jobs.items() if job.submitting and job.backend == "skypilot"]
        requests = self._records("api", "status", "--limit", "all") if names else []
        return names if any(request["name"] == _LAUNCH for request in requests) else []

    def jobs(self) -> dict[str, Activity]:
        on_their_way = self._on_their_way()  # first, so that none arrives between the two questions
        found = {job.name: _ACTIVITIES.get(job.status, "pending") for job in self._live()}
        for name in on_their_way:
            if found.get(name, "ending") == "ending":
                found[name] = "unknown"
        return found

    def cancel(self, names: Collection[str]) -> None:
        ids = [str(job.id) for job in self._live() if job.name in names]
        if ids:
            self._sky("jobs", "cancel", "--yes", *ids)

    def lost(self) -> list[str]:
        newest = {job.name: job.status for job in self._managed()}
        return [name for name, status in newest.items() if status == _LOST]

    def log(self, name: str, most_bytes: int | None = None) -> str:
        """Its exit status is the job's own, so it tells nothing of whether the log could be read."""
        ids = [job.id for job in self._managed("--refresh") if job.name == name]
        return self._sky("jobs", "logs", "--no-follow", str(ids[-1]), check=False) if ids else ""


def _yaml(task: dict[str, Any]) -> str:
    """JSON is YAML, and leaves no text open to be read as a number or a date."""
    return json.dumps(task, indent=2, ensure_ascii=False, default=str) + "\n"
