import pytest

from farflung.core.errors import UsageError
from farflung.core.settings import Settings, parse_assignments, parse_settings, parse_toml

TOML = 'merge = "mean"\nquorum = 2\nouter_lr = 0.7\n'


@pytest.mark.parametrize(
    ("typed", "meant"), [("quorom", "quorum"), ("sync-every", "sync_every"), ("OUTER_LR", "outer_lr")]
)
def test_an_unknown_setting_gets_the_nearest_name(typed, meant):
    with pytest.raises(UsageError, match=f"did you mean '{meant}'"):
        parse_settings({typed: 1})


@pytest.mark.parametrize(
    ("key", "value", "allowed"),
    [
        ("quorum", 0, "from 1 to"),
        ("quorum", "1.5", "whole number"),
        ("quorum", True, "whole number"),
        ("quorum", "none", "whole number"),
        ("quorum", [1], "whole number"),
        ("total_tokens", "1e999999999", "whole number"),
        ("outer_momentum", 1, "0 to below 1"),
        ("outer_lr", "nan", "above 0"),
        ("outer_lr", "0,7", "above 0"),
        ("grace", "-1", "adaptive, or seconds"),
        ("grace", "nan", "adaptive, or seconds"),
        ("upload_codec", "int3", "int4, fp32, bf16, int8, int2"),
        ("overlap", 24, "from 0 to 23"),
    ],
)
def test_an_impossible_value_gets_the_allowed_range(key, value, allowed):
    with pytest.raises(UsageError, match=f"{key} = .* is impossible.*{allowed}"):
        parse_settings({key: value})


def test_typed_values_are_read_as_meant():
    typed = ["merge = MEAN ", "total_tokens=2e9", "grace=1.5", "overlap=None", "mode='Lockstep'"]
    assert parse_settings(parse_assignments([*typed, "single_synchronizer=TRUE"])) == Settings(
        merge="mean", total_tokens=2 * 10**9, grace=1.5, mode="lockstep", single_synchronizer=True
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end):
    data = TOML.replace("mean", "Mean").replace("\n", line_end).encode(encoding)
    assert parse_settings(parse_toml(data, "run.toml")) == Settings(merge="mean", quorum=2, outer_lr=0.7)


@pytest.mark.parametrize("word", ["true", "True", "TRUE"])
def test_a_flag_in_a_file_may_have_any_letter_case(word):
    data = f"single_synchronizer = {word}  # one only\n".encode()
    assert parse_settings(parse_toml(data, "run.toml")).single_synchronizer


def test_no_break_spaces_pasted_from_a_web_page_are_spaces():
    assert parse_toml("quorum\u00a0=\u00a02".encode(), "run.toml") == {"quorum": 2}


def test_bad_syntax_names_its_place_and_the_form():
    with pytest.raises(UsageError, match=r"run\.toml is not valid TOML.*line 2"):
        parse_toml(b"quorum = 2\nmerge = mean\n", "run.toml")
    with pytest.raises(UsageError, match="KEY=VALUE"):
        parse_assignments(["quorum"])


def test_only_live_settings_change_in_a_live_run():
    assert Settings().changed({"sync_every": "50", "merge": "RDA"}) == Settings(sync_every=50)
    for settings, change in ((Settings(), {"merge": "mean"}), (Settings(mode="lockstep"), {"sync_every": 50})):
        with pytest.raises(UsageError, match=r"cannot change.*quorum"):
            settings.changed(change)


def test_the_overlap_defaults_to_half_the_interval_and_to_none_in_lockstep():
    assert (Settings(sync_every=30).overlap_steps, Settings(mode="lockstep").overlap_steps) == (15, 0)
