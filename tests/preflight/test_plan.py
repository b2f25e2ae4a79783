"""`farflung plan`. benchmarks/wan compares its times with a real run."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from farflung.core.errors import UsageError
from farflung.core.settings import Settings, parse_assignments, parse_settings
from farflung.numerics.changes import ChangeWriter, chunks, new_scratch
from farflung_services.cli.main import app
from farflung_services.preflight.plan import WIRE_BITS, Job, make_plan, parse_count

JOB = Job(parameters=10**9, step_s=1.0, learners=4, link_mbps=100)
FLAGS = ["plan", "--parameters", "1B", "--step-s", "1", "--learners", "4", "--link-mbps", "100"]


def run(*flags):
    return CliRunner().invoke(app, [*FLAGS, *flags], catch_exceptions=False).stdout


@pytest.mark.parametrize("codec", WIRE_BITS)
def test_its_sizes_are_those_of_the_real_codecs(codec):
    values = torch.randn(1 << 19, generator=torch.Generator().manual_seed(0)) * 1e-3
    writer = ChangeWriter(codec, len(values), {}, new_scratch(len(values)))
    for span in chunks(len(values)):
        writer.chunk(values[span])
    predicted = make_plan(replace(JOB, parameters=len(values)), Settings(upload_codec=codec, fragments=1))
    assert predicted.contribution_bytes == pytest.approx(len(writer.finish()), rel=0.05)


jobs = st.builds(
    Job,
    parameters=st.integers(1, 10**12),
    step_s=st.floats(0.01, 60),
    learners=st.integers(1, 1000),
    link_mbps=st.floats(1, 1e5),
    rtt_ms=st.floats(0, 1000),
)


@given(jobs)
def test_its_choice_hides_the_communication_and_one_step_less_does_not(job):
    found = make_plan(job, Settings())
    assert found.hidden and found.link_load <= 0.5 + 1e-9
    assert found.interval_s == pytest.approx(found.sync_every * job.step_s)
    shorter = Settings(sync_every=found.shortest_sync_every - 1, fragments=found.fragments)
    assert not make_plan(job, shorter, fixed_interval=True).hidden


def test_a_days_traffic_and_cost_by_hand():
    found = json.loads(run("--set", "sync_every=864", "--json"))
    download = 100 * 4 * 1e9 * 3.65 / 8  # intervals a day, learners, parameters, bytes each
    assert found["bytes_down_per_day"] == found["bytes_up_per_day"] == download
    assert found["egress_usd_per_day"] == pytest.approx(download / 1e9 * 0.09)
    assert 12e9 < found["synchronizer_memory_bytes"] < 13e9 and 5e9 < found["learner_memory_bytes"] < 6e9


def test_a_slower_link_or_a_wider_codec_needs_a_longer_interval():
    base = make_plan(JOB, Settings()).sync_every
    assert make_plan(replace(JOB, link_mbps=10), Settings()).sync_every > 5 * base
    assert make_plan(JOB, Settings(download_codec="int8")).sync_every > 2 * base
    assert make_plan(replace(JOB, link_mbps=10_000, step_s=5), Settings()).sync_every == Settings().sync_every


def test_an_interval_that_is_too_short_stretches_and_says_so():
    found = make_plan(JOB, Settings(sync_every=4), fixed_interval=True)
    assert found.interval_s > 4 and found.link_load == 1
    assert f"needs sync_every={found.shortest_sync_every}" in run("--set", "sync_every=4")


def test_it_ends_with_a_command_that_creates_the_planned_run():
    program, verb, *words = shlex.split(run("--set", "upload_codec=int8").splitlines()[-1])
    settings, found = parse_settings(parse_assignments(words[1::2])), make_plan(JOB, Settings(upload_codec="int8"))
    assert (program, verb, settings.upload_codec) == ("farflung", "init", "int8")
    assert (settings.sync_every, settings.fragments) == (found.sync_every, found.fragments)
    assert settings.warm_up_rounds == Settings().warm_up_rounds


def test_counts_as_people_write_them():
    assert [parse_count(text) for text in ("125m", " 1.3B", "7e9", "1,000")] == [
        125 * 10**6,
        13 * 10**8,
        7 * 10**9,
        1000,
    ]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--parameters", text) for text in ("", "many", "0", "nan", "infB")),
        *(("--step-s", "0"), ("--step-s", "nan"), ("--learners", "-1"), ("--link-mbps", "inf"), ("--rtt-ms", "-1")),
    ],
)
def test_impossible_numbers_are_named(flag, value):
    with pytest.raises(UsageError, match=flag.removeprefix("--")):
        run(flag, value)
