"""The AWS policies on MinIO, and the ACL on Redis: what they forbid, and that a whole run needs no more."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import redis

from deploy.roles import guarded_redis, store_user
from farflung.ledger.channel import ANNOUNCEMENTS, LEARNERS, PROGRESS, SYNCHRONIZERS
from farflung.ledger.ledger import Ledger
from farflung.schema import journal, keys
from farflung.schema.errors import AccessError
from farflung.transport.bus.redis_bus import RedisBus
from farflung.transport.store.interface import PART_BYTES
from farflung.transport.urls import open_store
from support.tools import output
from support.waiting import wait_gently

KEYS = {
    "run": keys.MANIFEST,
    "genesis": keys.GENESIS,
    "commit": keys.commit(0, 1),
    "amendment": keys.admin_record(1),
    "claim": keys.claim("a", 1),
    "contribution": keys.contribution(0, 0, "a", "token"),
    "update": keys.update(0, 1, "token"),
    "snapshot": keys.snapshot(0, 1, "token", "values"),
    "initial": keys.initial("token", "proposal"),
    "save": keys.save("a", 1, 1, "0" * 16, "state"),
    "batch": journal.batch_key("0" * 16, "writer", 1),
    "mailbox": keys.on_bus(keys.LEARNERS, "a.b.0"),
    "address": keys.REDIS_ADDRESS,
    "page": journal.page_key("0" * 16, 0, 1),
}
WRITES = {
    "learner": {"claim", "contribution", "initial", "save", "batch", "mailbox"},
    "service": {
        "run",
        "initial",
        "mailbox",
        "address",
        "genesis",
        "commit",
        "amendment",
        "update",
        "snapshot",
        "batch",
        "page",
    },
    "reader": set(),
}
DELETES = {
    "learner": {"save"},
    "service": {"contribution", "update", "snapshot", "initial", "save", "batch", "mailbox", "address"},
    "reader": set(),
}

SCRIPT = """
import time, torch, farflung
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())
with farflung.join(model, optimizer) as run:
    while not run.finished:
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)  # stands in for an accelerator
        run.step(tokens=4)
"""


def allowed(action, *arguments):
    try:
        action(*arguments)
    except AccessError:
        return False
    return True


@pytest.mark.parametrize("role", WRITES)
def test_what_a_role_may_do_in_the_store(role, minio_server, s3_url, monkeypatch):
    owner, neighbour = open_store(s3_url), open_store(s3_url + "2")
    neighbour.put(KEYS["save"], b"old")
    for name, value in store_user(minio_server, s3_url, role).items():
        monkeypatch.setenv(name, value)
    store, other_run = open_store(s3_url), open_store(s3_url + "2")
    assert not store.exists(keys.GENESIS)
    assert {kind for kind, key in KEYS.items() if allowed(store.create, key, b"new")} == WRITES[role]
    for key in KEYS.values():
        owner.put(key, b"old")
        assert store.get(key, 3) == b"old"
    assert {kind for kind, key in KEYS.items() if allowed(store.put, key, b"new")} == WRITES[role]
    assert allowed(store.put, KEYS["contribution"], bytes(2 * PART_BYTES + 1)) == (role == "learner")
    assert not allowed(store.delete, [KEYS["commit"], KEYS["genesis"]])
    assert {kind for kind, key in KEYS.items() if allowed(store.delete, [key])} == DELETES[role]
    assert {kind for kind, key in KEYS.items() if not owner.exists(key)} == DELETES[role]
    assert not allowed(other_run.get, KEYS["save"], 3)
    assert not allowed(other_run.put, KEYS["save"], b"new")


@pytest.mark.server
def test_a_learner_cannot_speak_for_a_synchronizer_or_harm_redis(tmp_path):
    with guarded_redis(tmp_path) as urls:
        bus = RedisBus(urls["learner"], "run")
        assert [allowed(bus.send, stream, b"x") for stream in (PROGRESS, ANNOUNCEMENTS)] == [True, False]
        assert [allowed(bus.post, board, "a", b"x") for board in (LEARNERS, SYNCHRONIZERS)] == [True, False]
        assert not allowed(bus.unpost, LEARNERS, ["a"])
        assert not allowed(RedisBus(urls["default"], "run").tail, PROGRESS)
        for user in ("learner", "service"):
            for command in ("FLUSHALL", "CONFIG GET maxmemory", "ACL LIST", "HSET elsewhere a b"):
                with pytest.raises(redis.exceptions.NoPermissionError):
                    RedisBus(urls[user], "run").client.execute_command(*command.split())


def test_a_whole_run_needs_no_more(minio_server, s3_url, tmp_path):
    command = (sys.executable, "-m", "farflung_services.cli")
    with guarded_redis(tmp_path) as urls, ExitStack() as stack:
        learner, service, reader = (
            store_user(minio_server, s3_url, role) | {"FARFLUNG_STORE": s3_url, "FARFLUNG_REDIS": urls.get(role, "")}
            for role in ("learner", "service", "reader")
        )
        settings = ("sync_every=4", "snapshot_every=2", "keep_versions=0")
        output(*command, "init", *(f"--set={setting}" for setting in settings), env=service)
        processes = []
        for arguments, role in (((*command, "sync"), service), ((sys.executable, "-c", SCRIPT), learner)):
            log = stack.enter_context((tmp_path / "log").open("a"))
            environment = os.environ | role | {"FARFLUNG_LEARNER": "a"}
            processes.append(stack.enter_context(subprocess.Popen(arguments, env=environment, stderr=log)))
            stack.callback(processes[-1].kill)
        ledger = Ledger.open(s3_url)

        def cleaned():
            assert not any(process.poll() for process in processes), (tmp_path / "log").read_text()
            return ledger.control().floors

        wait_gently(cleaned, "old payloads to go", 200)
        output(*command, "stop", env=service)
        assert [process.wait(120) for process in processes] == [0, 0]
        assert "refused" not in (tmp_path / "log").read_text()
        assert ledger.control().finished(1) and ledger.store.entries(keys.saves("a"))
        assert not ledger.store.exists(keys.update(0, 1, ledger.require_commit(0, 1).nonce))
        output(*command, "verify", env=reader)
        forker = store_user(minio_server, f"{s3_url}-fork", "service", also_reads=s3_url)
        output(*command, "fork", f"{s3_url}-fork", env=reader | forker)
        with redis.Redis.from_url(urls["operator"]) as operator:
            assert not [entry for entry in operator.acl_log() if not entry["object"].startswith("client|")]
