"""Each mistake gets one message with its remedy, the right exit status, and no secret."""

import socket
from collections.abc import Iterator

import pytest

from cli.command import answer, farflung, refusal
from support.servers import HOST
from support.staged import StagedRun


@pytest.fixture
def store(tmp_path, monkeypatch) -> str:
    monkeypatch.setenv("FARFLUNG_STORE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    return str(tmp_path / "store")


@pytest.fixture
def deaf_port() -> Iterator[int]:
    """Ours, so that nothing else can be listening there."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["init", "--set", "sync_evry=8"], "did you mean 'sync_every'?"),
        (["init", "--set", "outer_momentum=1.5"], "from 0 to below 1"),
        (["init", "--set", "[bold]quorum[/]"], "'[bold]quorum[/]' is not a setting; write KEY=VALUE"),
        (["init", "--config", "absent.toml"], "cannot read absent.toml"),
        (["up", "--set", "merge=median"], "isotropic, rda, mean"),
        (["demo", "--set", "quorum=4"], "raise --learners"),
        (["demo", "--data", "absent.txt"], "absent.txt"),
        (["admin", "--host", "0.0.0.0"], "set FARFLUNG_ADMIN_TOKEN"),
    ],
)
def test_wrong_usage_exits_2_and_leaves_nothing_behind(store, tmp_path, arguments, told):
    assert told in refusal(*arguments, code=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "code", "told"),
    [
        (["weight", "eu-1", "-1"], 2, "0 or more"),
        (["weight", "eu-1", "nan"], 2, "finite"),
        (["set", "fragments=3"], 2, "fragments cannot change"),
        (["weight", "eu-1", "1e308"], 2, "at most 1,000,000"),
        (["checkpoint", "../up"], 2, "letters, digits"),
        (["pause", "[red]nobody"], 1, "no learner named '[red]nobody'"),
        (["rollback", "never"], 1, "no checkpoint is named 'never'"),
        (["init", "--set", "quorum=5"], 1, "already holds a different run (quorum is 1 there and 5 here)"),
    ],
)
def test_a_refused_action_changes_nothing(store, arguments, code, told):
    run = StagedRun(store)
    run.join("eu-1")
    assert told in refusal(*arguments, code=code)
    assert run.ledger.control().position == 1


def test_no_store_is_given():
    assert "set FARFLUNG_STORE" in refusal("status", "--json", code=2)


@pytest.mark.parametrize(
    "command", ["status", "history", "sync", "train", "stop", "verify", "export out", "admin --port 0"]
)
def test_a_missing_run(store, command):
    assert "create one with `farflung init`" in refusal(*command.split(), code=1)


@pytest.mark.parametrize("command", ["up --port 0", "demo --port 0"])
def test_an_unreachable_redis(store, deaf_port, command):
    farflung("init")
    message = refusal(*command.split(), "--redis", f"redis://me:hunter2@{HOST}:{deaf_port}", code=1)
    assert f"cannot reach Redis at redis://{HOST}:{deaf_port}" in message
    assert "hunter2" not in message


def test_status_and_actions_go_on_without_redis(store, deaf_port, monkeypatch):
    StagedRun(store).join("eu-1")
    monkeypatch.setenv("FARFLUNG_REDIS", f"redis://me:hunter2@{HOST}:{deaf_port}")
    for done in (farflung("pause", "eu-1"), farflung("status", "--json"), farflung("status")):
        assert "cannot reach Redis" in done.stdout + done.stderr
        assert "hunter2" not in done.stdout + done.stderr
    status = answer("status")
    assert (status["bus"], status["learners"][0]["state"]) == ("unreachable", "paused")


@pytest.mark.parametrize("command", ["init", "status"])
def test_a_missing_bucket(s3_url, command):
    assert "'no-such-bucket' does not exist" in refusal(command, "--store", "s3://no-such-bucket/run", code=1)


@pytest.mark.parametrize("command", ["init", "sync"])
def test_wrong_credentials(s3_url, monkeypatch, command):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    message = refusal(command, "--store", s3_url, code=1)
    assert "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in message
    assert "hunter2" not in message


def test_a_taken_port(store):
    farflung("init")
    with socket.create_server((HOST, 0)) as taken:
        assert "choose another address or port" in refusal("admin", "--port", taken.getsockname()[1], code=1)


def test_a_settings_file_from_another_editor_reads_like_a_clean_one(store, tmp_path):
    (tmp_path / "run.toml").write_bytes('merge = "MEAN"\r\nquorum = 2\r\n'.encode("utf-8-sig"))
    first = answer("init", "--config", "run.toml", "--set", "quorum=3")
    assert (first["settings"]["merge"], first["settings"]["quorum"]) == ("mean", 3)
    assert answer("init", "--set", "merge=mean", "--set", "quorum=3") == first
