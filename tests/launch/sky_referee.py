"""Reads calls with SkyPilot's own parsers, in its own Python, and prints what it made of them. It runs no command."""

import json
import socket
import sys


def refuse(*arguments):
    raise SystemExit(f"SkyPilot tried to reach {arguments}")


socket.socket.connect = socket.getaddrinfo = refuse

import click  # noqa: E402
from sky.client.cli import command  # noqa: E402
from sky.jobs.state import ManagedJobStatus  # noqa: E402
from sky.schemas.api import responses  # noqa: E402
from sky.server.constants import REQUEST_NAME_PREFIX  # noqa: E402
from sky.server.requests.request_names import RequestName  # noqa: E402
from sky.skylet.job_lib import JobStatus  # noqa: E402
from sky.utils import common_utils, controller_utils, dag_utils  # noqa: E402

tasks = {}
for call in map(json.loads, sys.stdin):
    parser, words = command.cli, call["words"]
    while words and isinstance(parser, click.Group):
        parser, words = parser.commands[words[0]], words[1:]
    if call["words"]:
        parser.make_context(parser.name, words)
    if "task" in call:
        (task,) = dag_utils.load_chain_dag_from_yaml(call["task"]).tasks
        common_utils.check_cluster_name_is_valid(task.name)
        task.validate_name()
        task.validate_run()
        config = task.to_yaml_config() | {"secrets": sorted(task.secrets)}
        tasks[task.name] = config

facts = {
    "tasks": tasks,
    "ended": {status.value: status.is_terminal() for status in (*ManagedJobStatus, *JobStatus)},
    "fields": sorted(responses.ManagedJobRecord.model_fields),
    "requests": [REQUEST_NAME_PREFIX + name.value for name in RequestName],
    "no controller": controller_utils.Controllers.JOBS_CONTROLLER.value.default_hint_if_non_existent,
}
print(json.dumps(facts, default=str))
