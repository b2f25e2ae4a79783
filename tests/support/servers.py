"""Real Redis and MinIO processes on loopback, with or without pytest."""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import boto3
import redis
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.waiting import wait_until

HOST = "127.0.0.1"
PORTS = range(10_000, 20_000)
TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"


class MissingServerError(RuntimeError):
    pass


def free_port() -> int:
    """A port that nothing else will take before its server binds it.

    The system gives ephemeral ports to outgoing connections at any time, so these lie below them. All the test
    processes of a machine draw from one counter, so no two get the same.
    """
    with Path(tempfile.gettempdir(), f"farflung-test-ports-{os.getuid()}").open("a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        for _ in PORTS:
            counter.write(".")
            counter.flush()
            with suppress(OSError), socket.socket() as probe:
                probe.bind((HOST, PORTS[counter.tell() % len(PORTS)]))
                return int(probe.getsockname()[1])
    raise OSError(f"no port is free in {PORTS}")


def rank_variables(size: int) -> list[dict[str, str]]:
    """What `torchrun` would give each rank."""
    meeting = {"MASTER_ADDR": HOST, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    return [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def find_program(name: str) -> str:
    if found := shutil.which(name) or shutil.which(name, path=TOOLS):
        return found
    raise MissingServerError(
        f"{name} is not installed; put it on PATH, or install micromamba or conda and run `make tools`"
    )


class Server(ABC):
    """`kill` is a crash, and `start` brings it back on the same port and files. `stop` also deletes the files."""

    program: str
    process: subprocess.Popen[bytes]

    def __init__(self, *args: str, port: int | None = None, host: str = HOST) -> None:
        self._path = self._find()
        self._args = args
        self.host = host
        self.port = port or free_port()
        self.directory = Path(tempfile.gettempdir(), f"farflung-{self.program}-{secrets.token_hex(6)}")

    def start(self) -> Self:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        log = self.directory / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [self._path, *self._arguments(), *self._args],
                cwd=self.directory,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.program} exited at start:\n{log.read_text(errors='replace')[-2000:]}")
            return self._answers()

        try:
            wait_until(ready, f"{self.program} to answer on port {self.port}")
        except BaseException:
            self.stop()
            raise
        return self

    def kill(self) -> None:
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def stop(self) -> None:
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _find(self) -> str:
        return find_program(self.program)

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    @abstractmethod
    def _arguments(self) -> list[str]: ...

    @abstractmethod
    def _answers(self) -> bool: ...


class RedisServer(Server):
    """Keeps nothing across a restart, unless its extra arguments say so."""

    program = "redis-server"

    @property
    def url(self) -> str:
        return f"redis://{self.host}:{self.port}"

    def client(self, **options: Any) -> redis.Redis:
        return redis.Redis(self.host, self.port, protocol=2, retry=Retry(NoBackoff(), 0), **options)

    def _arguments(self) -> list[str]:
        return ["--bind", self.host, "--port", str(self.port), "--save", "", "--appendonly", "no"]

    def _answers(self) -> bool:
        try:
            with self.client() as client:
                return bool(client.ping())
        except redis.AuthenticationError:
            return True
        except (redis.ConnectionError, redis.TimeoutError):
            return False


class FakeRedisServer(RedisServer):
    """fakeredis, as the embedded bus serves it on a machine without Redis."""

    def _find(self) -> str:
        return sys.executable

    def _arguments(self) -> list[str]:
        return ["-c", f"from farflung_services.local.bus import serve; serve({self.port})"]

    def _environment(self) -> dict[str, str]:
        return os.environ | {"PATH": ""}  # or it would start redis-server, which `kill` would not reach


def embedded_bus() -> RedisServer:
    """The bus that `farflung demo` would use."""
    return RedisServer() if shutil.which("redis-server") else FakeRedisServer()


class MinioServer(Server):
    program = "minio"
    bucket = "farflung-test"
    authority: str | None = None

    def __init__(self, *args: str, port: int | None = None, host: str = HOST) -> None:
        super().__init__(*args, port=port, host=host)
        self.access_key, self.secret_key = "farflung-test", secrets.token_hex(16)

    @property
    def endpoint(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self) -> Any:
        session = boto3.Session(self.access_key, self.secret_key, region_name="us-east-1")
        config = Config(retries={"total_max_attempts": 1}, max_pool_connections=32, proxies={})
        return session.client("s3", endpoint_url=self.endpoint, config=config, verify=self.authority)

    def new_store_url(self) -> str:
        return f"s3://{self.bucket}/{secrets.token_hex(6)}"

    def _arguments(self) -> list[str]:
        return ["server", "data", "--quiet", "--address", f"{self.host}:{self.port}", "--certs-dir", "certs"]

    def _environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")} | {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }

    def _answers(self) -> bool:
        try:
            socket.create_connection((self.host, self.port), timeout=1).close()
            self.client().create_bucket(Bucket=self.bucket)
        except ClientError as error:
            return bool(error.response["Error"]["Code"] == "BucketAlreadyOwnedByYou")
        except (OSError, BotoCoreError):
            return False
        return True
