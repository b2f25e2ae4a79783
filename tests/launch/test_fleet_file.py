"""What a fleet's file may say, and what a dry run makes of it."""

import pytest

from cli.command import answer_here, farflung, refusal
from farflung.schema.errors import UsageError
from farflung_services.launch.fleet_file import read_fleet_file
from support.tools import ROOT

EXAMPLE = ROOT / "examples/fleet.toml"
GROUP = 'store = "s3://bucket/run"\n[learners.eu]\ncommand = "python train.py"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "fleet.toml").write_bytes(text.encode(encoding))
        return read_fleet_file(tmp_path / "fleet.toml")

    return read


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "store is missing"),
        (GROUP + "cont = 2", "learners.eu.cont is unknown; did you mean count?"),
        (GROUP + "count = -1", "learners.eu.count is wrong"),
        (GROUP + "count = true", "learners.eu.count is wrong"),
        (GROUP + 'backend = "aws"', "learners.eu.backend is wrong"),
        (GROUP + 'redis = "redis://host"', "learners.eu.redis belongs at the top"),
        (GROUP + "nodes = 2", "learners.eu.nodes must be 1"),
        (GROUP + "spot = true", "learners.eu.spot is for SkyPilot"),
        (GROUP + 'backend = "skypilot"\ngpus = 8', "learners.eu.gpus must name their kind"),
        (GROUP + 'backend = "skypilot"', "services.host is missing"),
        (GROUP + 'workdir = "absent"', "learners.eu.workdir is not a folder"),
        (GROUP + 'env = { HF_TOKEN = "hunter2" }', 'write secrets = ["HF_TOKEN"]'),
        (GROUP + 'secrets = { HF_TOKEN = "hunter2" }', "a secret does not belong in the file"),
        ('redis = "redis://:hunter2@host"\n' + GROUP, "redis is wrong: a secret does not belong"),
        *(
            (GROUP.replace("python", words), "learners.eu.command is wrong: it must be one program")
            for words in ("cd x&&python", "A=1 python", "ls\\npython", "python >log")
        ),
        (GROUP.replace("python ", "python\N{NO-BREAK SPACE}"), "command is wrong: it holds a no-break space"),
        (GROUP.replace('"python train.py"', "[]"), "command is wrong: it must be text, or a list of words"),
        (GROUP.replace("python", "# python"), "learners.eu.command is wrong"),
        (GROUP + 'env = { OUT = "$(pwd)/out" }', "learners.eu.env.OUT is wrong: a '$' must start"),
        (GROUP + 'workdir = "$SCRATCH/code"', "learners.eu.workdir is wrong: variables are not expanded"),
        (GROUP.replace("s3://bucket", "$SCRATCH"), "store is wrong: variables are not expanded"),
        (GROUP.replace("s3://bucket", "~no-such-user"), "store is wrong"),
        (GROUP + 'backend = "slurm"\noptions = { clusters = "b" }', "would hide the jobs from `down`"),
        (GROUP + "count = 2.000", "2.000 is ambiguous"),
        (GROUP.replace("python", "torchrun") + "ranks = 2", "learners.eu.command starts ranks"),
        (GROUP.replace("train.py", "it's"), "learners.eu.command is wrong"),
        (GROUP.replace(".eu", '."e u"'), "learners.e u:"),
        (GROUP.replace(".eu", ""), "learners.command is not a group"),
        (GROUP + "[settings]\nquorom = 2", "settings: "),
        (GROUP + "[plan]\nstep_s = 2", "plan.parameters is missing"),
        (GROUP + 'file_mounts = { "/data" = "." }', "file_mounts is for SkyPilot"),
        (GROUP + "count = ", "fleet.toml"),
    ],
)
def test_a_mistake_is_named_with_its_key(read, text, said):
    with pytest.raises(UsageError) as error:
        read(text)
    assert said in str(error.value) and "hunter2" not in str(error.value)


def test_a_file_as_people_save_it_means_the_same(read):
    clean = read(GROUP + 'count = 2\nbackend = "slurm"\n')
    assert read((GROUP + 'count = "2"\nbackend = " Slurm"').replace("\n", "\r\n"), "utf-8-sig") == clean


def test_words_and_counts_mean_what_was_typed(read):
    text = GROUP.replace('"python train.py"', '["python3", 3.10, 1e-4, "--bias=True", "$HOME"]')
    plan = 'count = "1k"\n[plan]\nparameters = 1.5e9\nstep_s = 2.0\nlink_mbps = 1e3\ntokens_per_step = "0.25M"'
    fleet = read(text + plan)
    assert fleet.learners["eu"].command == "python3 3.10 1e-4 --bias=True '$HOME'"
    sizes = fleet.plan_job()
    assert (sizes.learners, sizes.parameters, sizes.tokens_per_step) == (1000, 1_500_000_000, 250_000)


def test_a_dry_run_prints_the_jobs_and_the_plan_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("LEARNER_SECRET", "hunter2")
    printed = farflung("launch", EXAMPLE, "--dry-run").stdout
    assert "--partition=gpu" in printed and "egress a day" in printed and "hunter2" not in printed
    jobs = [(job["name"], job["nodes"], job["gpus"]) for job in answer_here("launch", EXAMPLE, "--dry-run")["jobs"]]
    assert jobs == [
        ("services", 1, 0),
        ("america-1", 1, 8),
        ("america-2", 1, 8),
        ("europe-1", 2, 8),
        ("campus-1", 1, 8),
    ]
    assert not list(tmp_path.iterdir())


def test_the_users_text_is_printed_under_an_ascii_locale(tmp_path, monkeypatch):
    file = tmp_path / "fleet.toml"
    file.write_text(GROUP.replace("train.py", "entraîné.py"), "utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "entraîné.py" in farflung("launch", file, "--dry-run", encoding="utf-8").stdout


def test_a_missing_secret_is_named_before_anything_starts(tmp_path):
    (file := tmp_path / "fleet.toml").write_text(GROUP.replace("s3://bucket/", "") + 'secrets = ["NOT_EXPORTED"]')
    assert "learners.eu.secrets names the variable NOT_EXPORTED" in refusal("launch", file, code=2)
    assert list(tmp_path.iterdir()) == [file]
