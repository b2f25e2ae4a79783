import json
import sys

import pytest
import typer
from typer.testing import CliRunner

from farflung.schema.errors import UsageError
from farflung_services.cli.simulate import simulate
from farflung_services.simulator.failures import availability
from farflung_services.simulator.tape import read_tape

app = typer.Typer(rich_markup_mode=None)
app.command()(simulate)


def run(words):
    return CliRunner().invoke(app, f"--hours 0.3 {words}", catch_exceptions=False)


def report(words):
    return json.loads(run(f"{words} --json").stdout)


def test_the_figures_are_those_of_the_cluster_asked_for():
    decoupled, rigid = report("--chips 2.4M"), report("--chips 2,400,000 --learners 1 --no-elastic")
    compared = decoupled["compared"]
    assert 0 < rigid["goodput"] == compared["non-elastic"]["goodput"] < compared["elastic"]["goodput"]
    assert compared["elastic"]["goodput"] < decoupled["goodput"] < decoupled["uptime"] <= 1
    assert 1 < decoupled["rounds"]["learners_per_round"] < 8 and rigid["rounds"] is None


def test_the_users_own_failure_rate_counts():
    assert report("--chips 1200 --chip-mtbf-days 0.365 --learners 1")["goodput"] < 0.7
    assert report("--chips 1200 --learners 1")["goodput"] > 0.95


def test_the_tape_holds_the_failures_that_were_reported(tmp_path):
    found = report(f"--learners 3 --seed 5 --tape {tmp_path / 'tape.csv'}")
    assert availability(read_tape(tmp_path / "tape.csv"), 3, found["duration_s"]).goodput == found["goodput"]


def test_people_get_a_table_and_a_plot(tmp_path):
    text = run(f"--learners 2 --plot {tmp_path / 'plot.png'}").stdout
    assert all(words in text for words in ("non-elastic", "decoupled, 2 learners", "rounds held"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(UsageError, match="pip install matplotlib"):
        run(f"--plot {tmp_path / 'plot.png'}")


@pytest.mark.parametrize(
    "words", ["--chips 0", "--chips 1.5", "--chips 2,4M", "--learners 0", "--repair-s nan", "--chip-mtbf-days 0"]
)
def test_an_impossible_number_is_wrong_usage(words):
    result = run(words)
    assert result.exit_code == 2 and words.split()[0] in result.output


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--chips 4", "cannot make 8 learners"),
        ("--quorum 9", "never reach"),
        ("--plot {}/plot.doc", r"\.png"),
        ("--tape {}/absent/tape.csv", "cannot write"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(tmp_path, words, problem):
    with pytest.raises(UsageError, match=problem):
        run(words.format(tmp_path))
