"""What a job may do in the bucket, how large it is, and what it learns from its cloud."""

import json
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cli.command import answer_here
from farflung.schema.errors import AccessError, UsageError
from farflung.transport.urls import open_store
from farflung_services.launch.agent import cloud
from farflung_services.launch.agent.context import JobContext
from farflung_services.launch.spec import JobSpec
from farflung_services.launch.store_access import scoped_keys
from support.cluster import in_background
from support.waiting import wait_until


@pytest.mark.parametrize(
    ("role", "own", "other"), [("learner", "saves/a", "commits/a"), ("service", "commits/a", "saves/a")]
)
def test_a_store_that_can_issues_keys_for_one_role_in_one_run(s3_url, monkeypatch, role, own, other):
    for name, value in scoped_keys(s3_url, role).items():
        monkeypatch.setenv(name, value)
    open_store(s3_url).put(own, b"")
    for url, key in ((s3_url, other), (f"{s3_url}2", own)):
        with pytest.raises(AccessError):
            open_store(url).put(key, b"")


@pytest.mark.parametrize("site", [{"backend": "slurm"}, {"backend": "skypilot", "place": "gcp", "identity": "mine"}])
def test_launch_stops_rather_than_copy_the_operators_credentials(make_fleet, monkeypatch, site):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "the operator's")
    fleet = make_fleet("s3://bucket/run")
    fleet.add("far", **site)
    with pytest.raises(
        UsageError, match=r"learners\.far has no credentials.*learner role.*secrets = \{ AWS_ACCESS_KEY_ID"
    ):
        fleet.launch()


def test_jobs_are_sized_from_the_plan(fleet):
    fleet.values["services"] = {"backend": "slurm"}
    fleet.values["plan"] = {"parameters": "8B", "step_s": 4, "link_mbps": 10_000, "sync_cores": 16}
    fleet.add("hpc", backend="slurm", gpus=8)
    fleet.add("own", backend="slurm", options={"mem_per_cpu": "4G"})
    found = answer_here("launch", fleet.save(), "--dry-run")
    services, learner, own = (job["text"].partition("\n")[0] for job in found["jobs"])
    memory_gb = [int(text.partition("--mem=")[2].partition("G")[0]) for text in (services, learner)]
    assert memory_gb[0] > found["plan"]["synchronizer_memory_bytes"] / 1e9 and "--cpus-per-task=16" in services
    assert memory_gb[1] > found["plan"]["node_memory_bytes"] / 1e9 + 32 and "--mem=" not in own


class Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        signed = {"X-aws-ec2-metadata-token": "token", "Metadata-Flavor": "Google", "Metadata": "true"}
        is_signed = self.command == "PUT" or any(self.headers[name] == value for name, value in signed.items())
        answers = (answer for word, answer in self.server.answers.items() if word in self.path and is_signed)
        answer = next(answers, None)
        self.send_response(404 if answer is None else 200)
        self.end_headers()
        self.wfile.write((answer or "").encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "address", "notice", "calm", "alarm"),
    [
        ("AWS", "public-ipv4", "instance-action", None, '{"action": "terminate"}'),
        ("GCP", "external-ip", "preempted", "FALSE", "TRUE"),
        ("Azure", "publicIpAddress", "scheduledevents", '{"Events": []}', '{"Events": [{"EventType": "Preempt"}]}'),
    ],
)
def test_an_agent_learns_its_address_and_leaves_on_a_spot_notice(monkeypatch, name, address, notice, calm, alarm):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.answers = {"api/token": "token", address: "203.0.113.7", notice: calm}
        in_background(server.serve_forever)
        monkeypatch.setenv("FARFLUNG_METADATA", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", json.dumps({"cloud": name}))
        assert cloud.own_address() == "203.0.113.7" and not cloud.is_being_reclaimed()
        context = JobContext(JobSpec(role="learner", spot=True))
        server.answers[notice] = alarm
        wait_until(lambda: context.signalled, "the notice")
        server.shutdown()
