"""Jobs in the clouds and on Kubernetes, through SkyPilot's command line.

Learners are managed jobs, which SkyPilot starts again after a preemption. The services are a cluster of their own,
since their address has to stay.
"""

import json
import re
import shlex
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from farflung.schema.errors import UnavailableError
from farflung_services.launch.backends.interface import Activity, Backend, call
from farflung_services.launch.jobs import SERVICES, Job
from farflung_services.launch.orders import TERMINATED
from farflung_services.launch.wheel import wheel_name, write_wheel

WHEELS, ENVIRONMENT = "~/.farflung-wheel", "~/.farflung-env"
SERVICES_IMAGE = "docker:debian:12"
"""The clouds' own images have a Redis older than 7."""
_ENDED = ("SUCCEEDED", "CANCELLED", "FAILED")
_ACTIVITIES: dict[str, Activity] = {"RUNNING": "running", "WINDING_DOWN": "ending", "CANCELLING": "ending"}
_NO_CONTROLLER = "No in-progress managed jobs"
_NEW_ENVIRONMENT = f"""\
export PATH="$PATH:$HOME/.local/bin"
uv venv --quiet --allow-existing --seed --python 3.12 {ENVIRONMENT}
. {ENVIRONMENT}/bin/activate
"""
_REDIS = "command -v redis-server || { sudo apt-get update && sudo apt-get install --yes redis-server; }\n"


def _records(*words: str) -> Any:
    """SkyPilot may print news of its server first."""
    printed = call(["sky", *words, "--output", "json"])
    if not (start := re.search(r"^[\[{][\]}]?$", printed, re.MULTILINE)):
        raise UnavailableError(f"`sky {' '.join(words)}` printed no JSON; install SkyPilot 0.14 or later")
    return json.JSONDecoder().raw_decode(printed, start.start())[0]


class SkyPilot(Backend):
    programs = ("sky",)
    poll_s = 10.0

    def _resources(self, job: Job) -> dict[str, Any]:
        site, orders = job.site, job.orders
        resources: dict[str, Any] = {"infra": site.place} if site.place else {}
        if orders.role == "services":
            ports = [port for port in (orders.redis_port, orders.admin_port) if port]
            return resources | {"image_id": SERVICES_IMAGE, "cpus": "4+"} | site.options | {"ports": ports}
        if orders.role == "check":
            large = ("accelerators", "instance_type", "cpus", "memory", "network_tier", "use_spot")
            return resources | {key: value for key, value in site.options.items() if key not in large} | {"cpus": "2+"}
        resources |= {"accelerators": job.gpus} if job.gpu_count else {}
        return (
            resources | {"use_spot": job.spot, "job_recovery": {"recover_on_exit_codes": [TERMINATED]}} | site.options
        )

    def task(self, job: Job) -> dict[str, Any]:
        """With the secrets' names alone."""
        site, role = job.site, job.orders.role
        python = shlex.quote(site.python or "python")
        if not site.python:
            enter, installer = f". {ENVIRONMENT}/bin/activate\n", _NEW_ENVIRONMENT + "uv pip install"
        else:
            enter = f'export PATH={shlex.quote(str(Path(site.python).parent))}:"$PATH"\n' if "/" in site.python else ""
            installer = f"{enter}{python} -m pip install"
        extras = "'[gcs]'" if self.home.store.startswith("gs://") else ""
        wheel = f"{WHEELS}/{wheel_name()}"
        setup = f"set -e\n{_REDIS * bool(job.orders.redis_port)}{installer} --quiet {wheel}{extras}\n"
        if site.python:  # pip would keep other code that has the same version number
            setup += f"{python} -m pip install --quiet --force-reinstall --no-deps {wheel}\n"
        return {
            "name": self.home.prefix + job.name,
            "num_nodes": job.orders.nodes,
            "resources": self._resources(job),
            **({"workdir": site.workdir} if role != "services" or site.setup else {}),
            "file_mounts": {wheel: str(self.home.folder / wheel_name())},
            "envs": job.inherited | job.env,
            "secrets": dict.fromkeys(job.secrets, "[secret]"),
            "setup": setup + site.setup,
            "run": f"{enter}exec {job.agent(python)}\n",
        }

    def describe(self, job: Job) -> str:
        return _yaml(self.task(job))

    @cached_property
    def _wheel(self) -> Path:
        write_wheel(path := self.home.folder / wheel_name())
        return path

    def submit(self, job: Job) -> None:
        """The secrets go by a file, since in SkyPilot's environment a learner's keys would replace the user's own."""
        name = self.home.prefix + job.name
        file = self._wheel.with_name(f"{job.name}.yaml")
        self.home.write(file.name, _yaml(self.task(job) | {"secrets": job.secrets}))
        launch = ["launch", "--cluster", name, "--down"] if job.name == SERVICES else ["jobs", "launch", "--name", name]
        try:
            call(["sky", *launch, "--detach-run", "--yes", str(file)])
        finally:
            file.unlink()

    def _managed(self, *options: str) -> list[dict[str, Any]]:
        try:
            records = _records("jobs", "queue", "--all", *options)
        except UnavailableError as error:
            if _NO_CONTROLLER not in str(error):
                raise
            return []
        return [record for record in records if (record["job_name"] or "").startswith(self.home.prefix)]

    def _live(self) -> list[tuple[int, str, Activity]]:
        return [
            (job["job_id"], job["job_name"].removeprefix(self.home.prefix), _ACTIVITIES.get(job["status"], "pending"))
            for job in self._managed()
            if not job["status"].startswith(_ENDED)
        ]

    def _cluster(self) -> str | None:
        """The status of the services' cluster."""
        return next((one["status"] for one in _records("status") if one["name"] == self.home.prefix + SERVICES), None)

    def jobs(self) -> dict[str, Activity]:
        found, name = {name: activity for _, name, activity in self._live()}, self.home.prefix + SERVICES
        if cluster := self._cluster():
            statuses = [job["status"] for job in _records("queue", name).get(name, ())] if cluster == "UP" else []
            waiting = any(not status.startswith(_ENDED) for status in statuses)
            found[SERVICES] = "running" if "RUNNING" in statuses else "pending" if waiting else "ending"
        return found

    def cancel(self, names: Collection[str]) -> None:
        if keys := [str(key) for key, name, _ in self._live() if name in names]:
            call(["sky", "jobs", "cancel", "--yes", *keys])
        if SERVICES in names and self._cluster():
            call(["sky", "down", "--yes", self.home.prefix + SERVICES])

    def log(self, name: str, most_bytes: int | None = None) -> str:
        """Its exit status is the job's own, so it tells nothing of whether the log could be read."""
        if name == SERVICES:
            return call(["sky", "logs", "--no-follow", self.home.prefix + name], check=False) if self._cluster() else ""
        keys = [job["job_id"] for job in self._managed("--refresh") if job["job_name"] == self.home.prefix + name]
        return call(["sky", "jobs", "logs", "--no-follow", str(max(keys))], check=False) if keys else ""

    def address(self, host: str, port: int) -> str:
        printed = call(["sky", "status", "--endpoint", str(port), self.home.prefix + SERVICES])
        return printed.split()[-1].rpartition("://")[2]


def _yaml(task: dict[str, Any]) -> str:
    """JSON is YAML, and leaves no text open to be read as a number or a date."""
    return json.dumps(task, indent=2, ensure_ascii=False, default=str) + "\n"
