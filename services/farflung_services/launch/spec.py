"""What a job's agent is told, and how it answers. Neither holds a secret."""

import re
from typing import Literal, NamedTuple, cast

from pydantic import BaseModel, ConfigDict

Role = Literal["services", "check", "learner", "evaluator"]
JobState = Literal["starting", "ready", "passed", "finished", "dismissed", "stopped", "failed"]

LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"
FAILED, TERMINATED = 3, 143
"""An agent's exit statuses."""
LEAVE_S = 75.0
"""Longer than `join`'s default leave_timeout_s."""


class JobSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: Role
    ticket: str = ""
    """Differs for each submission, so that an earlier job's log or dismissal is not taken for this one's."""
    secrets: tuple[str, ...] = ()
    """The variables whose values must not reach the log."""
    command: str = ""
    """One rank's, for bash."""
    nodes: int = 1
    ranks: int = 1
    """On each node."""
    restarts: int = 0
    stalled_after_s: float = 0.0
    synchronizers: int = 0
    bind: str = ""
    redis_port: int = 0
    """0 if the fleet has a Redis of its own."""
    admin_port: int = 0
    """0 for a standby."""
    admin_bind: str = ""
    host: str = ""
    """By which the other sites reach the services. If it is empty, the agent finds out."""
    spot: bool = False

    @property
    def open_ports(self) -> list[int]:
        listening = ((self.redis_port, self.bind), (self.admin_port, self.admin_bind))
        return [port for port, bind in listening if port and bind == EVERYWHERE]


class Report(NamedTuple):
    state: JobState
    detail: str = ""

    def line(self, ticket: str) -> str:
        return f"farflung job {ticket} {self.state}: {' '.join(self.detail.split())}"


def last_report(log: str, ticket: str) -> Report | None:
    """Every backend keeps a job's output, even after it has forgotten the job."""
    found = re.findall(rf"farflung job {ticket} (\w+): ?(.*)", log)
    return Report(cast(JobState, found[-1][0]), found[-1][1].strip()) if found else None


def host_line(ticket: str, host: str) -> str:
    return f"farflung host of {ticket} is {host}"


def last_host(log: str, ticket: str) -> str:
    return "".join(re.findall(host_line(ticket, r"([\w.-]+)"), log)[-1:])
