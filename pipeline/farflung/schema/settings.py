"""A run's settings, and the messages for wrong ones."""

import difflib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, model_validator

from farflung.schema.choices import CODEC_CHOICES, OUTER_OPTIMIZER_CHOICES, CodecName, OuterOptimizerName
from farflung.schema.errors import UsageError
from farflung.schema.parsing import tidy
from farflung.schema.wire import Frozen

_CODECS = f"one of {', '.join(CODEC_CHOICES)}"
USUAL_INTERVAL = 24
FIRST_INTERVAL = 0.25


def _setting(default: Any, allowed: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"allowed": allowed}, **limits)


def _whole(default: int | None, low: int, high: int, description: str) -> Any:
    return _setting(default, f"a whole number from {low} to {high:,}", description, ge=low, le=high)


class Settings(Frozen):
    """Stored with the run, so that every learner and synchronizer reads the same ones."""

    TAG = "Settings"
    model_config = ConfigDict(allow_inf_nan=False)

    mode: Literal["decoupled", "lockstep"] = _setting(
        "decoupled", "decoupled or lockstep", "Whether learners train on during a round, or wait for it."
    )
    sync_every: int = _setting(
        USUAL_INTERVAL,
        "auto, or a whole number from 1 to 1,000,000,000",
        "H: inner steps between two versions of a fragment.",
        ge=1,
        le=10**9,
    )
    auto_sync_every: bool = _setting(
        True, "true or false", "Whether H follows the round trip and the budget. `sync_every=auto` turns it on."
    )
    warm_up_rounds: int = _whole(
        36, 0, 1000, "First rounds, over which the interval grows from H/4 to H. None in lockstep."
    )
    earlier_rounds: int = _whole(
        0, 0, 10**12, "The rounds that a fork's weights have behind them. The warm-ups go on from there."
    )
    fragments: int | None = _whole(None, 1, 4096, "P: parts of the model. By default derived from its size.")
    overlap: int | None = _whole(None, 0, 10**9, "Steps that a round may take. By default H/2, or 0 in lockstep.")
    quorum: int = _whole(1, 1, 10**5, "K: usable contributions that a round needs.")
    start_learners: int = _whole(1, 1, 10**5, "Learners that must have joined before any starts.")
    grace: Literal["adaptive"] | Annotated[float, Field(ge=0, le=86400)] = _setting(
        "adaptive", "adaptive, or seconds from 0 to 86400", "How long a round waits for more once it has its quorum."
    )
    merge: Literal["isotropic", "rda", "mean"] = _setting(
        "isotropic", "one of isotropic, rda, mean", "How contributions are averaged."
    )
    weighting: Literal["tokens_squared_per_step", "tokens", "equal"] = _setting(
        "tokens_squared_per_step", "one of tokens_squared_per_step, tokens, equal", "A contribution's weight."
    )
    outer_optimizer: OuterOptimizerName = _setting(
        "nesterov", f"one of {', '.join(OUTER_OPTIMIZER_CHOICES)}", "What turns a merged pseudo-gradient into a step."
    )
    outer_lr: Literal["auto"] | Annotated[float, Field(gt=0, le=10)] = _setting(
        "auto", "auto, or a number above 0, up to 10", "The outer learning rate. auto is 0.6 to 1, by the merge."
    )
    outer_momentum: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = _setting(
        "auto", "auto, or a number from 0 to below 1", "The outer Nesterov momentum. auto warms up to 0.75."
    )
    outer_schedule: Literal["adaptive", "fixed"] = _setting(
        "adaptive",
        "adaptive or fixed",
        "Whether an outer step that is left to auto follows each round's circumstances.",
    )
    outlier_ratio: Annotated[float, Field(gt=1, le=1e6)] | None = _setting(
        4.0, "none, or a number above 1, up to 1e6", "How many times the usual size a contribution may be."
    )
    carry: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = _setting(
        "auto", "auto, or a number from 0 to 1", "The share of the steps in flight that a learner keeps. 0 overwrites."
    )
    keep_local: float = _setting(
        0.0, "a number from 0 to 1", "The share of its own weights that a learner keeps when it adopts.", ge=0, le=1
    )
    upload_codec: CodecName = _setting("dz2.2", _CODECS, "The codec of contributions.")
    download_codec: CodecName = _setting("dz2.2", _CODECS, "The codec of updates.")
    total_tokens: int | None = _whole(None, 1, 10**18, "The run finishes after this many. By default it has no end.")
    when_cut_off: Literal["train", "wait"] = _setting(
        "train", "train or wait", "What a learner does once it has been cut off so long that more work may be lost."
    )
    keep_versions: int = _whole(24, 0, 10**9, "Past versions of a fragment whose payloads are kept, at least.")
    snapshot_every: int = _whole(48, 1, 10**6, "Versions between two snapshots of a fragment.")
    save_every: int = _whole(128, 0, 10**9, "Intervals between a learner's optimizer saves. 0 turns all saves off.")
    save_precision: Literal["compact", "bf16", "exact"] = _setting(
        "compact",
        "one of compact, bf16, exact",
        "In which a learner saves its optimizer's moving averages, if they are over 1 MiB.",
    )
    keep_saves: int = _whole(32, 0, 10**6, "Absent learners whose saved state is kept, newest first.")
    checkpoint_every_tokens: Literal["auto"] | Annotated[int, Field(ge=1, le=10**18)] | None = _setting(
        "auto",
        "auto, none, or a whole number from 1 to 1e18",
        "Tokens between automatic checkpoints. auto is hourly, and none also leaves out the one at the end.",
    )
    keep_checkpoints: int = _whole(8, 1, 1000, "Automatic checkpoints that are kept.")
    learner_timeout_s: float = _setting(
        10.0, "seconds from 1 to 86400", "Silence after which a learner counts as lost.", ge=1, le=86400
    )
    single_synchronizer: bool = _setting(
        False, "true or false", "Accept a store without create-only writes, and promise to run one synchronizer."
    )

    @model_validator(mode="before")
    @classmethod
    def _derive_defaults(cls, values: Any) -> Any:
        """A number for H turns its tuning off. Lockstep keeps to fixed steps, so it has no warm-up either."""
        if not isinstance(values, dict):
            return values
        if values.get("sync_every") == "auto":
            return values | {"sync_every": USUAL_INTERVAL, "auto_sync_every": True}
        if values.get("mode") == "lockstep":
            return {"warm_up_rounds": 0, "auto_sync_every": False, "merge": "rda"} | values
        return {"auto_sync_every": False} | values if "sync_every" in values else values

    def differences(self, other: "Settings") -> list[str]:
        return [key for key in Settings.model_fields if getattr(self, key) != getattr(other, key)]

    def interval(self, version: int) -> float:
        """The steps from this version of a fragment to the next. Learners drift apart fastest when a run is young."""
        version += self.earlier_rounds
        if version >= self.warm_up_rounds:
            return self.sync_every
        return max(1.0, self.sync_every * math.pow(FIRST_INTERVAL, 1 - version / self.warm_up_rounds))

    @property
    def carries(self) -> bool:
        """Whether learners keep their unmerged work. Lockstep and `keep_local` are the papers' algorithms."""
        return self.mode == "decoupled" and not self.keep_local and self.carry != 0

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
        if tidy("sync_every", changes.get("sync_every"), whole=False) == "auto":  # it goes on from the present value
            changes = {key: value for key, value in changes.items() if key != "sync_every"} | {"auto_sync_every": True}
        kept = self.model_dump(exclude={"auto_sync_every"} if "sync_every" in changes else None)
        updated = _each_possible(kept | dict(changes))
        live = LIVE | (LIVE_WHEN_DECOUPLED if self.mode == "decoupled" else set())
        for key in changes:
            if key not in live and getattr(updated, key) != getattr(self, key):
                raise UsageError(f"{key} cannot change in a live {self.mode} run; these can: {', '.join(sorted(live))}")
        return _possible_together(updated)


LIVE = {
    *("quorum", "grace", "outer_lr", "outer_momentum", "keep_versions", "total_tokens"),
    *("snapshot_every", "save_every", "keep_saves", "learner_timeout_s", "outlier_ratio", "when_cut_off"),
    *("checkpoint_every_tokens", "keep_checkpoints", "save_precision"),
}
LIVE_WHEN_DECOUPLED = {"sync_every", "auto_sync_every", "overlap", "warm_up_rounds", "carry", "outer_schedule"}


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
    if settings.auto_sync_every and settings.mode == "lockstep":
        raise UsageError("sync_every = auto is for decoupled mode, since lockstep keeps to fixed steps; give a number")
    if settings.carry not in ("auto", 0) and not settings.carries:
        raise UsageError("carry is for decoupled mode without keep_local; leave one of them out")
    return settings


def _impossible(key: str, value: Any) -> UsageError:
    extra = Settings.model_fields[key].json_schema_extra
    assert isinstance(extra, dict)
    return UsageError(f"{key} = {value!r} is impossible; it must be {extra['allowed']}")


def _tidy(key: str, value: Any) -> Any:
    kind: Any = Settings.model_fields[key].annotation
    if isinstance(value, bool) and kind is not bool:
        raise _impossible(key, value)
    return tidy(key, value, whole=kind in (int, int | None) or key == "checkpoint_every_tokens")
