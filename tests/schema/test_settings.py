import json

import pytest

from farflung.schema.errors import UsageError
from farflung.schema.parsing import float_unless_ambiguous, parse_assignments, parse_toml
from farflung.schema.settings import Settings, parse_settings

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
        ("outer_optimizer", "adam", "one of nesterov"),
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


SOURCES = {
    "assignment": lambda key, text: parse_assignments([f"{key}= {text}"]),
    "toml": lambda key, text: parse_toml(f"{key} = {text}".encode(), "run.toml"),
    "toml string": lambda key, text: parse_toml(f'{key} = "{text}"'.encode(), "run.toml"),
    "json": lambda key, text: json.loads(f'{{"{key}": {text}}}', parse_float=float_unless_ambiguous),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_point_that_may_separate_thousands_is_refused_in_every_whole_number(source):
    fields = Settings.model_json_schema()["properties"]
    whole = [key for key, field in fields.items() if "whole number" in field["allowed"]]
    assert {"total_tokens", "quorum"} < set(whole)
    for key in whole:
        for read in (parse_settings, Settings().changed):
            with pytest.raises(UsageError, match=rf"{key} = 1\.000 is ambiguous.*write 1000, or 1 if"):
                read(SOURCES[source](key, "1.000"))
    with pytest.raises(UsageError, match=r"250\.500 is ambiguous.*write 250500$"):
        parse_settings(SOURCES[source]("total_tokens", "250.500"))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("total_tokens", "2e9", 2 * 10**9),
        ("total_tokens", "1.5e9", 15 * 10**8),
        ("total_tokens", "1.250e9", 125 * 10**7),
        ("total_tokens", "1000.000", 1000),
        ("sync_every", "24.0", 24),
        ("overlap", "0.000", 0),
        ("outer_lr", "1.000", 1.0),
        ("grace", "1.250", 1.25),
    ],
)
def test_a_number_with_one_meaning_is_read(source, key, text, meant):
    assert getattr(parse_settings(SOURCES[source](key, text)), key) == meant


def test_bytes_of_another_encoding_in_a_comment_do_no_harm():
    assert parse_toml("# café\nquorum = 2  # ÿ\n".encode("latin-1"), "run.toml") == {"quorum": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, mark, line_end):
    data = (mark + TOML).replace("mean", "Mean").replace("\n", line_end).encode(encoding)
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
