"""A run's settings, and the messages for wrong ones."""

import codecs
import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, model_validator

from farflung.core.errors import UsageError
from farflung.core.wire import Frozen

CodecName = Literal["int4", "fp32", "bf16", "int8", "int2"]
_CODECS = "one of int4, fp32, bf16, int8, int2"
FIRST_INTERVAL = 0.25


def _setting(default: Any, allowed: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"allowed": allowed}, **limits)


def _whole(default: int | None, low: int, high: int, description: str) -> Any:
    return _setting(default, f"a whole number from {low} to {high:,}", description, ge=low, le=high)


class Settings(Frozen):
    """Stored with the run, so that every learner and synchronizer reads the same ones."""

    model_config = ConfigDict(allow_inf_nan=False)

    mode: Literal["decoupled", "lockstep"] = _setting(
        "decoupled", "decoupled or lockstep", "Whether learners train on during a round, or wait for it."
    )
    sync_every: int = _whole(24, 1, 10**9, "H: inner steps between two versions of a fragment.")
    warm_up_rounds: int = _whole(
        36, 0, 1000, "First rounds, over which the interval grows from H/4 to H. By default none if H is given."
    )
    fragments: int | None = _whole(None, 1, 4096, "P: parts of the model. By default derived from its size.")
    overlap: int | None = _whole(None, 0, 10**9, "Steps that a round may take. By default H/2, or 0 in lockstep.")
    quorum: int = _whole(1, 1, 10**5, "K: usable contributions that a round needs.")
    start_learners: int = _whole(1, 1, 10**5, "Learners that must have joined before any starts.")
    grace: Literal["adaptive"] | Annotated[float, Field(ge=0, le=86400)] = _setting(
        "adaptive", "adaptive, or seconds from 0 to 86400", "How long a round waits for more once it has its quorum."
    )
    merge: Literal["rda", "mean"] = _setting("rda", "rda or mean", "How contributions are averaged.")
    weighting: Literal["tokens_squared_per_step", "tokens", "equal"] = _setting(
        "tokens_squared_per_step", "one of tokens_squared_per_step, tokens, equal", "A contribution's weight."
    )
    outer_lr: Literal["auto"] | Annotated[float, Field(gt=0, le=10)] = _setting(
        "auto", "auto, or a number above 0, up to 10", "The outer learning rate. auto is 0.6, or more with the mean."
    )
    outer_momentum: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = _setting(
        "auto", "auto, or a number from 0 to below 1", "The outer Nesterov momentum. auto warms up to 0.75."
    )
    keep_local: float = _setting(
        0.0, "a number from 0 to 1", "The share of its own weights that a learner keeps when it adopts.", ge=0, le=1
    )
    upload_codec: CodecName = _setting("int4", _CODECS, "The codec of contributions.")
    download_codec: CodecName = _setting("int4", _CODECS, "The codec of updates.")
    total_tokens: int | None = _whole(None, 1, 10**18, "The run finishes after this many. By default it has no end.")
    keep_versions: int = _whole(30, 0, 10**9, "Past versions of a fragment whose payloads are kept, at least.")
    snapshot_every: int = _whole(10, 1, 10**6, "Versions between two snapshots of a fragment.")
    save_every: int = _whole(64, 0, 10**9, "Intervals between a learner's optimizer saves. 0 turns all saves off.")
    keep_saves: int = _whole(32, 0, 10**6, "Absent learners whose saved state is kept, newest first.")
    learner_timeout_s: float = _setting(
        10.0, "seconds from 1 to 86400", "Silence after which a learner counts as lost.", ge=1, le=86400
    )
    single_synchronizer: bool = _setting(
        False, "true or false", "Accept a store without create-only writes, and promise to run one synchronizer."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_given_interval_holds_from_the_start(cls, values: Any) -> Any:
        if isinstance(values, dict) and ("sync_every" in values or values.get("mode") == "lockstep"):
            return {"warm_up_rounds": 0} | values
        return values

    def interval(self, version: int) -> float:
        """The steps from this version of a fragment to the next. Learners drift apart fastest when a run is young."""
        if version >= self.warm_up_rounds:
            return self.sync_every
        return max(1.0, self.sync_every * math.pow(FIRST_INTERVAL, 1 - version / self.warm_up_rounds))

    @property
    def overlap_steps(self) -> int:
        if self.overlap is not None:
            return self.overlap
        return 0 if self.mode == "lockstep" else self.sync_every // 2

    def phase(self, fragment: int, fragments: int) -> int:
        """The step within each interval at which a fragment is due."""
        return fragment * self.sync_every // fragments

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with changes that are allowed in a live run."""
        kept = self.model_dump(exclude={"warm_up_rounds"} if "sync_every" in changes else None)
        updated = _each_possible(kept | dict(changes))
        live = LIVE | (LIVE_WHEN_DECOUPLED if self.mode == "decoupled" else set())
        for key in changes:
            if key not in live and getattr(updated, key) != getattr(self, key):
                raise UsageError(f"{key} cannot change in a live {self.mode} run; these can: {', '.join(sorted(live))}")
        return _possible_together(updated)


LIVE = {
    *("quorum", "grace", "outer_lr", "outer_momentum", "keep_versions", "total_tokens"),
    *("snapshot_every", "save_every", "keep_saves", "learner_timeout_s"),
}
LIVE_WHEN_DECOUPLED = {"sync_every", "overlap", "warm_up_rounds"}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Settings from what a person typed."""
    return _possible_together(_each_possible(values))


def _each_possible(values: Mapping[str, Any]) -> Settings:
    for key in values:
        if key not in Settings.model_fields:
            nearest = difflib.get_close_matches(str(key).lower(), Settings.model_fields, n=1, cutoff=0)[0]
            raise UsageError(f"unknown setting {key!r}; did you mean {nearest!r}?")
    try:
        return Settings.model_validate({key: _tidy(key, value) for key, value in values.items()})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise _impossible(key, values[key]) from None


def _possible_together(settings: Settings) -> Settings:
    if settings.overlap_steps >= settings.sync_every:
        raise UsageError(
            f"overlap = {settings.overlap} is impossible with sync_every = {settings.sync_every}; "
            f"it must be from 0 to {settings.sync_every - 1}"
        )
    if settings.warm_up_rounds and settings.mode == "lockstep":
        raise UsageError("warm_up_rounds is for decoupled mode, since lockstep keeps to fixed steps; leave it out")
    return settings


def _impossible(key: str, value: Any) -> UsageError:
    extra = Settings.model_fields[key].json_schema_extra
    assert isinstance(extra, dict)
    return UsageError(f"{key} = {value!r} is impossible; it must be {extra['allowed']}")


def _tidy(key: str, value: Any) -> Any:
    is_flag = Settings.model_fields[key].annotation is bool
    if isinstance(value, bool) and not is_flag:
        raise _impossible(key, value)
    if not isinstance(value, str):
        return value
    text = value.strip().strip("\"'").lower()
    if text in ("none", "null"):
        return None
    try:
        number = Decimal(text)  # so that 2e9 is a whole number
    except InvalidOperation:
        return text
    return int(number) if number.is_finite() and number.adjusted() < 30 and number == int(number) else text


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"{assignment!r} is not a setting; write KEY=VALUE, such as quorum=2")
        values[key.strip()] = value
    return values


def plain_text(data: bytes) -> bytes:
    """A text file's bytes as UTF-8 with LF line ends and no byte-order mark, however an editor saved it."""
    for marks, encoding in (
        ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
        ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ):
        if data.startswith(marks):
            data = data.decode(encoding, errors="replace").encode()
            break
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parse_toml(data: bytes, source: str) -> dict[str, Any]:
    text = plain_text(data).decode(errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    try:
        return tomllib.loads(re.sub(r"(?i)=[ \t]*(true|false)\b", lambda flag: flag[0].lower(), text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{source} is not valid TOML: {error}; write lines such as merge = "mean"') from None
