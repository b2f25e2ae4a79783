"""`farflung plan`. benchmarks/wan compares its times with a real run."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from farflung.numerics.deltas import DeltaWriter, chunks, new_scratch
from farflung.schema.choices import CODEC_CHOICES
from farflung.schema.errors import UsageError
from farflung.schema.layout import plan_layout
from farflung.schema.parsing import parse_assignments
from farflung.schema.settings import Settings, parse_settings
from farflung_services.cli.main import app
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan
from schema.test_matrices import llama

JOB = Job(parameters=10**9, step_s=1.0, learners=4, link_mbps=100)
FLAGS = ["plan", "--parameters", "1B", "--step-s", "1", "--learners", "4", "--link-mbps", "100"]


def run(*flags):
    return CliRunner().invoke(app, [*FLAGS, *flags], catch_exceptions=False).stdout


@pytest.mark.parametrize("codec", CODEC_CHOICES)
def test_its_sizes_are_those_of_the_real_codecs(codec):
    values = torch.randn(1 << 19, generator=torch.Generator().manual_seed(0)) * 1e-3
    writer = DeltaWriter(codec, len(values), {}, new_scratch(len(values)))
    for span in chunks(len(values)):
        writer.chunk(values[span])
    predicted = make_plan(replace(JOB, parameters=len(values)), Settings(upload_codec=codec, fragments=1))
    assert predicted.contribution_bytes == pytest.approx(len(writer.finish()), rel=0.05)


jobs = st.builds(
    Job,
    parameters=st.integers(1, 10**11),
    step_s=st.floats(0.01, 60),
    learners=st.integers(1, 1000),
    link_mbps=st.floats(1, 1e5),
    rtt_ms=st.floats(0, 1000),
    ranks=st.integers(8, 64),
    nodes=st.integers(1, 8),
    sync_cores=st.integers(1, 64),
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
    download = 100 * 4 * 1e9 * 2.2 / 8  # intervals a day, learners, parameters, bytes each
    assert found["bytes_down_per_day"] == found["bytes_up_per_day"] == round(download)
    assert found["egress_usd_per_day"] == pytest.approx(download / 1e9 * 0.09)
    assert 8e9 < found["synchronizer_memory_bytes"] < 9e9 and 5e9 < found["learner_memory_bytes"] < 6e9


def test_it_offers_each_codec_with_its_price_and_its_loss():
    found = json.loads(run("--set", "sync_every=864", "--json"))
    prices = {offer["codec"]: offer["egress_usd_per_day"] for offer in found["codecs"]}
    assert prices == pytest.approx({"int4": 36 * 3.65 / 8, "dz2.2": 36 * 2.2 / 8, "dz0.9": 36 * 0.95 / 8})
    assert prices["dz2.2"] == found["egress_usd_per_day"]
    losses = [offer["loss_percent"] for offer in found["codecs"]]
    assert losses[0] == 0 < losses[1] < losses[2]


def test_compact_saves_are_a_fifth_of_the_size_and_checkpoints_take_room():
    usual, exact, unpinned = (
        make_plan(JOB, Settings(**given))
        for given in ({}, {"save_precision": "exact"}, {"checkpoint_every_tokens": None})
    )
    assert exact.bytes_saved_per_day == pytest.approx(5 * usual.bytes_saved_per_day, rel=0.05)
    assert 0 < usual.bucket_bytes - unpinned.bucket_bytes <= 8 * 8e9  # a snapshot each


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


def test_ranks_share_the_memory_and_nodes_the_transfers():
    settings = Settings(fragments=16, sync_every=1000, merge="rda")
    one, ranks, nodes, capped = (
        make_plan(replace(JOB, **shape), settings)
        for shape in ({}, {"ranks": 8}, {"ranks": 8, "nodes": 4}, {"ranks": 8, "nodes": 4, "site_mbps": 100})
    )
    assert ranks.rank_memory_bytes == pytest.approx(75e6 + (5e9 + 9e9 / 16) / 8 + 4e9 / 16)  # one fragment at a join
    assert ranks.node_memory_bytes == ranks.learner_memory_bytes == pytest.approx(4 * nodes.node_memory_bytes)
    assert ranks.stages_s["encode"] < one.stages_s["encode"] / 2
    assert nodes.stages_s["upload"] == one.stages_s["upload"]
    assert nodes.join_s == pytest.approx(ranks.join_s / 4, rel=0.06) and capped.join_s == ranks.join_s


def test_it_counts_what_the_isotropic_merge_takes():
    job = replace(JOB, parameters=8 * 10**9, ranks=8, step_s=4, link_mbps=10_000, tokens_per_step=1 << 16)
    ours, plain = (make_plan(job, Settings(fragments=32, merge=merge)) for merge in ("isotropic", "rda"))
    layout = plan_layout(llama(4096, 14336, 32), 32, whole_matrices=True)
    matrices = [matrix for index in range(32) for matrix in layout.matrices(index)]
    assert 1 < ours.isotropic_operations * job.parameters / sum(matrix.operations for matrix in matrices) < 1.25
    assert 1 < ours.isotropic_device_bytes / max(matrix.device_bytes for matrix in matrices) < 1.35
    assert 0.005 < ours.isotropic_share < 0.02 and plain.isotropic_operations == plain.stages_s["even out"] == 0
    assert ours.round_trip_s - plain.round_trip_s == pytest.approx(job.step_s)  # a learner adopts between steps
    assert ours.rank_memory_bytes - plain.rank_memory_bytes == pytest.approx(4 * job.parameters / 32, rel=0.25)
    assert make_plan(replace(job, tokens_per_step=512), Settings()).isotropic_operations == 0


def test_a_synchronizers_cores_shorten_the_merge():
    small, large = (make_plan(replace(JOB, sync_cores=cores), Settings(fragments=16)) for cores in (1, 16))
    assert large.stages_s["merge"] < small.stages_s["merge"] / 2


def test_it_says_why_a_faster_link_does_not_help():
    assert "set by a node's link" in run()
    for mbps in ("10000", "100000"):
        assert "set by the TCP window of 3 connections over 100 ms" in run("--link-mbps", mbps)


def test_a_whole_run_by_hand():
    flags = "--tokens 400M --tokens-per-step 1k --learner-usd-per-hour 36 --upload-usd-per-gb 0.1 --restarts-per-day 2"
    found = json.loads(
        run(
            *flags.split(),
            *["--set", "sync_every=1000", "--set", "warm_up_rounds=0", "--set", "save_every=0", "--json"],
        )
    )
    whole, exchanged_gb = found["run"], 100 * 4 * 2.2 / 8
    assert whole["rounds"] == 100
    assert whole["duration_s"] == pytest.approx(100_000 + 2 * 4e9 / (0.95 * 100e6 / 8), rel=0.001)
    days = whole["duration_s"] / 86_400
    assert whole["usd"] == pytest.approx(
        {
            "learners": 4 * 36 * 24 * days,
            "synchronizers": 0,
            "downloads": 0.09 * exchanged_gb,
            "uploads": 0.1 * (4 + exchanged_gb),
            "joins": 0.09 * (3 * 4 + 2 * days * (4 + 2.2 / 8)),
            "storage": 0.023 * found["bucket_bytes"] / 1e9 * days / 30,
        }
    )
    assert whole["total_usd"] == pytest.approx(sum(whole["usd"].values()))
    warmed = run(*flags.split(), "--set", "sync_every=1000", "--set", "warm_up_rounds=36")
    assert "117 rounds in 28.0 h" in warmed and "total_tokens=400000000" in warmed


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        ("", []),
        ("--link-mbps 20 --step-s 10", ["join", "last send"]),
        ("--notice-s 2", ["last send"]),
        ("--tokens 4k --tokens-per-step 100", ["few rounds"]),
        ("--learners 100 --sync-cores 1 --step-s 10", ["synchronizer"]),
        ("--set save_every=1 --set save_precision=exact", ["save"]),
        ("--node-memory-gb 4 --sync-memory-gb 8", ["node memory", "synchronizer memory"]),
        ("--sync-memory-gb 8 --synchronizers 3", []),
    ],
)
def test_it_warns_of_what_does_not_fit(flags, kinds):
    flags = ("--link-mbps", "1000", *flags.split())
    warnings = json.loads(run(*flags, "--json"))["warnings"]
    assert [warning["kind"] for warning in warnings] == kinds
    assert all(warning["message"] in run(*flags) for warning in warnings)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--parameters", text) for text in ("", "many", "0", "nan", "infB")),
        *(("--step-s", "0"), ("--step-s", "nan"), ("--learners", "-1"), ("--link-mbps", "inf"), ("--rtt-ms", "-1")),
        *(("--ranks", "0"), ("--nodes", "2"), ("--sync-cores", "0"), ("--site-mbps", "0"), ("--tokens", "1B")),
        *(("--tokens-per-step", "lots"), ("--notice-s", "-1"), ("--learner-usd-per-hour", "nan")),
    ],
)
def test_impossible_numbers_are_named(flag, value):
    done = CliRunner().invoke(app, [*FLAGS, flag, value])
    assert done.exit_code == 2 or isinstance(done.exception, UsageError)
    assert flag.removeprefix("--") in f"{done.output} {done.exception}"


@pytest.mark.parametrize(
    "words",
    [
        *(f"simulate --{name} 2.000" for name in ("chips", "learners", "slice-chips", "sync-every", "flight-steps")),
        *("demo --tokens 2.000 --learners 0", "demo --learners 2.000 --tokens 0"),  # the 0 keeps a demo from starting
        *("plan --learners 2.000", "plan --parameters 2.000", "logs --tail 2.000 a", "doctor --max-mb 2.000"),
    ],
)
def test_no_command_guesses_at_a_count_with_two_meanings(words):
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 2 and words.split()[1] in done.output and "write 2000, or 2 if" in done.output


def test_a_whole_option_is_read_as_a_setting_is():
    assert run("--learners", "2e1") == run("--learners", "20.0") == run("--learners", "0.02k") != run()
    budget = ("--tokens-per-step", "250k")
    assert run(*budget, "--tokens", "20B") == run(*budget, "--set", "total_tokens=20000000000")
    assert run(*budget, "--tokens", "20B", "--json") == run(*budget, "--set", "total_tokens=20B", "--json")
