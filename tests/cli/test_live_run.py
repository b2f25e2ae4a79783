"""One real run, steered from start to end by the commands alone."""

from contextlib import ExitStack, closing
from pathlib import Path

import httpx
from safetensors.torch import load_file

from cli.command import answer, farflung, lines, running
from farflung.schema import keys
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status
from support.waiting import wait_until


def test_a_run_from_init_to_export(tmp_path: Path, redis_url, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setenv("FARFLUNG_STORE", str(store))
    monkeypatch.setenv("FARFLUNG_REDIS", redis_url)
    settings = ("sync_every=4", "fragments=2", "start_learners=2", "snapshot_every=2")
    farflung("init", *(f"--set={setting}" for setting in settings))
    with ExitStack() as stack:
        observer = stack.enter_context(closing(Observer.open(None, None)))
        sync = stack.enter_context(running(tmp_path, "sync", "sync", "--name", "s1", "--health-port", 0))
        learners = [
            stack.enter_context(running(tmp_path, name, "train", "--name", name, "--region", "eu", "--threads", 1))
            for name in ("a", "b")
        ]

        def await_round(what: str, wanted) -> None:
            after = observer.ledger.control().position

            def committed() -> bool:
                return any(c.control >= after and wanted(c) for c in observer.ledger.heads())

            wait_until(committed, f"a round {what}", 120)

        def shares(commit) -> dict[str, float]:
            return {entry.learner: entry.weight for entry in commit.merged}

        await_round("of both learners", lambda commit: shares(commit) == {"a": 1, "b": 1})
        probes = sync.wait_for(r"(http://\S+)/healthz").group(1)
        assert httpx.get(f"{probes}/readyz", trust_env=False, timeout=60).status_code == 200
        status = answer("status")
        assert [(one["name"], one["state"], one["region"]) for one in status["learners"]] == [
            ("a", "active", "eu"),
            ("b", "active", "eu"),
        ]
        farflung("checkpoint", "early")
        farflung("pause", "b")
        await_round("without b", lambda commit: shares(commit) == {"a": 1} and not commit.absent)
        farflung("weight", "b", 3)
        farflung("resume", "b")
        await_round("with b reweighted", lambda commit: shares(commit) == {"a": 1, "b": 3})
        farflung("rollback", "early")
        await_round("after the rollback", lambda commit: commit.generation and len(commit.merged) == 2)
        farflung("stop")
        assert [one.process.wait() for one in (*learners, sync)] == [0, 0, 0], sync.output()
        assert {one.state for one in build_status(observer.observe()).learners} == {"left"}

    status, history = answer("status"), lines("history")
    assert (status["state"], status["rounds"]) == ("finished", len(history))
    hashes = {(one["fragment"], one["version"]): one["hash"] for one in history}
    (pinned,) = (one["versions"] for one in status["checkpoints"] if one["name"] == "early")
    returns = {one["fragment"]: one["hash"] for one in history if one["rollback"] == "early"}
    assert all(returns[index] == hashes[index, version] for index, version in enumerate(pinned) if version)

    farflung("set", "keep_versions=0")
    assert answer("gc")["bytes"] > 0
    farflung("export", tmp_path / "last.safetensors")
    farflung("export", tmp_path / "early.safetensors", "--checkpoint", "early")
    last, early = (load_file(tmp_path / f"{name}.safetensors") for name in ("last", "early"))
    assert last.keys() == early.keys()
    assert not last["embedding.weight"].equal(early["embedding.weight"])

    assert answer("verify")["commits"] == len(history)
    (store / keys.commit(0, 1)).write_bytes(b"damaged")
    assert keys.commit(0, 1) in farflung("verify", code=1).stderr
