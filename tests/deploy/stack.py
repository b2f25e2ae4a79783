"""Does what `docker compose up` does, with local processes for containers.

Commands, variables, replicas, health checks and the order of the start are compose.yaml's own. Only what a container
would provide is replaced: hosts and ports by free ones on loopback, volumes by folders, and images by programs.
"""

import json
import os
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from support.servers import HOST, free_port
from support.tools import ROOT, output, tool
from support.waiting import wait_gently

PORTS = ("9000", "6379", "8470", "9090")
OWN_PORT = "8471"
"""Each synchronizer listens on it in its own container."""
ENTRYPOINTS = {"minio": "minio", "prometheus": "prometheus"}


def configuration(*profiles: str, override: Path | None = None, **variables: str) -> dict[str, Any]:
    """Without the .env and the override that someone may have put in this checkout."""
    flags = [word for profile in profiles for word in ("--profile", profile)]
    flags += ["--env-file", os.devnull, "--file", "compose.yaml", *(("--file", str(override)) if override else ())]
    return json.loads(output(tool("docker-compose"), *flags, "config", "--format", "json", env=variables))


class Stack:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.configure()
        self.ports = {port: str(free_port()) for port in PORTS}
        self.containers: dict[str, list[subprocess.Popen[bytes]]] = {}
        self._healthy: dict[str, list[Any]] = {}
        image = ROOT / os.environ["IMAGE_ROOT"] if os.environ.get("IMAGE_ROOT") else None
        self._workdir = image / "app" if image else ROOT
        programs = [tool(name) for name in ("minio", "redis-server", "redis-cli", "prometheus", "wget")]
        python = image / "opt/farflung/bin" if image else Path(sys.executable).parent
        self._path = os.pathsep.join([str(python), *(os.path.dirname(path) for path in programs), os.defpath])

    def configure(self, **variables: str) -> None:
        # The image's health check is a command of Silo, and the server here is MinIO.
        check = f"wget -q -O /dev/null http://{HOST}:9000/minio/health/cluster"
        self._services = configuration("monitoring", MINIO_HEALTHCHECK=check, **variables)["services"]

    def environment(self, service: str) -> dict[str, str]:
        given = self._services[service].get("environment", {})
        return {name: self._mounted(service, self._local(value)) for name, value in given.items()}

    def _mounted(self, service: str, text: str) -> str:
        for volume in self._services[service].get("volumes", ()):
            text = re.sub(rf"(?<![^=]){volume['target']}\b", self._mount(volume), text)
        return text

    def _local(self, text: str, own_port: int = 0) -> str:
        ports = self.ports | {OWN_PORT: str(own_port)}
        text = re.sub(rf"\b({'|'.join(self._services)})(?=:\d)|0\.0\.0\.0", HOST, text)
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], text)

    def _mount(self, volume: dict[str, Any]) -> str:
        folder = self._folder / Path(volume["source"]).name
        folder.mkdir(exist_ok=True)
        for file in Path(volume["source"]).iterdir() if volume["type"] == "bind" and not any(folder.iterdir()) else ():
            (folder / file.name).write_text(self._local(file.read_text()))
        return str(folder)

    def _start(self, name: str) -> None:
        service, port = self._services[name], free_port()
        command = [self._mounted(name, self._local(word, port)) for word in service["command"]]
        if name in ENTRYPOINTS:
            command.insert(0, ENTRYPOINTS[name])
        # A container has none of this process's variables.
        environment = {"PATH": self._path, "HOME": str(self._folder), **self.environment(name)}
        options = {"env": environment, "cwd": self._workdir if "farflung" in service["image"] else self._folder}
        replicas = self.containers.setdefault(name, [])
        with (self._folder / f"{name}-{len(replicas)}.log").open("wb") as log:
            replicas.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options))
        if "healthcheck" in service:
            kind, *test = (self._local(word, port) for word in service["healthcheck"]["test"])
            self._healthy.setdefault(name, []).append((["sh", "-c", *test] if kind == "CMD-SHELL" else test, options))

    def _meets(self, name: str, condition: str) -> bool:
        self.check()
        if condition == "service_completed_successfully":
            return all(process.poll() == 0 for process in self.containers[name])
        assert condition == "service_healthy"
        checks = self._healthy[name]
        return all(subprocess.run(test, capture_output=True, **options).returncode == 0 for test, options in checks)

    def up(self, *extra: str, **scale: int) -> None:
        """The services without a profile, and `extra`. Those that are running are left alone, or scaled up."""
        wanted = {n: s for n, s in self._services.items() if n in extra or "profiles" not in s}
        for name in TopologicalSorter({n: s.get("depends_on", {}) for n, s in wanted.items()}).static_order():
            for other, need in wanted[name].get("depends_on", {}).items():
                wait_gently(lambda: self._meets(other, need["condition"]), f"{other} to be ready", 180)  # noqa: B023
            replicas = scale.get(name, wanted[name].get("deploy", {}).get("replicas", 1))
            while len(self.containers.get(name, ())) < replicas:
                self._start(name)
        for name in self._healthy:
            wait_gently(lambda: self._meets(name, "service_healthy"), f"{name} to be healthy", 180)  # noqa: B023

    def log(self, name: str) -> str:
        return "".join(file.read_text() for file in sorted(self._folder.glob(f"{name}-*.log")))

    def check(self) -> None:
        for name, replicas in self.containers.items():
            assert not any(process.poll() for process in replicas), f"{name} has failed:\n{self.log(name)[-3000:]}"

    def stop(self, name: str) -> list[int]:
        for process in self.containers[name]:
            process.terminate()
        codes = [process.wait(120) for process in self.containers[name]]
        del self.containers[name]
        self._healthy.pop(name, None)
        return codes

    def down(self) -> dict[str, list[int]]:
        """In the reverse order of the start. The volumes stay."""
        return {name: self.stop(name) for name in reversed(list(self.containers))}

    def kill(self) -> None:
        for process in (process for replicas in self.containers.values() for process in replicas):
            process.kill()
            process.wait()
