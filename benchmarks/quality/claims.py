"""The study's tables: which runs each row compares."""

from dataclasses import dataclass, replace

from benchmarks.quality.trial import Trial

KINDS = ("gpt", "moe", "vit")
SHIPPED = {kind: Trial(kind, 4000, points=8) for kind in KINDS}
SMALL = {kind: Trial(f"small-{kind}", 6000) for kind in KINDS}
STEADY = SMALL["gpt"]
EXACT_H = replace(STEADY, settings={"sync_every": 24})
"""The defaults without the warm-up of H, which lockstep cannot have."""
EIGHT = Trial("small-gpt", 12000, learners=8)
DILOCO = {"merge": "mean", "outer_lr": 0.7, "outer_momentum": 0.9}


@dataclass(frozen=True)
class Row:
    title: str
    trial: Trial
    against: Trial
    """If it is data-parallel, it runs at its best learning rate."""
    live: bool = False


def _parallel(trial: Trial) -> Trial:
    return replace(trial, parallel=True, settings={})


def _against_parallel(title: str, base: Trial, **changes: object) -> Row:
    return Row(title, replace(base, **changes), _parallel(replace(base, **changes)))


def _varied(title: str, base: Trial = STEADY, **changes: object) -> Row:
    return Row(title, replace(base, **changes), base)


def _set(title: str, **settings: object) -> Row:
    return _varied(title, settings=settings)


def _classic(interval: int, **settings: object) -> Row:
    """Lockstep with no overlap, and no compression but bf16, as the all-reduce has."""
    plain = {"mode": "lockstep", "sync_every": interval, "upload_codec": "bf16", "download_codec": "bf16"}
    title = f"H {interval}, {'the outer step of the paper' if settings else 'default outer step'}"
    return Row(title, replace(EIGHT, flight=0, settings=plain | settings), _parallel(EIGHT))


def _unequal(title: str, **settings: object) -> Row:
    return _varied(title, scenario="unequal", settings=settings)


TABLES = {
    "shipped": [_against_parallel(kind, trial) for kind, trial in SHIPPED.items()],
    "controls": [
        *(
            _against_parallel(f"{kind}, no warm-up of H", trial, settings=EXACT_H.settings)
            for kind, trial in SHIPPED.items()
        ),
        *(
            _against_parallel(f"{kind}, learning rates warm up 5 times as long", trial, lr_warm_up=0.15)
            for kind, trial in SHIPPED.items()
        ),
    ],
    "small": [_against_parallel(trial.recipe, trial) for trial in SMALL.values()],
    "classic": [
        *(_classic(interval) for interval in (24, 100, 500)),
        _classic(500, **DILOCO),
        Row("decoupled, defaults", EIGHT, _parallel(EIGHT)),
        Row("one learner alone", Trial(EIGHT.recipe, EIGHT.steps // 8, learners=1, parallel=True), _parallel(EIGHT)),
    ],
    "claims": [
        _varied("different data on each learner", clustered=True),
        _varied("half of the contributions lost", lost=0.5),
        _varied("learners come and go", scenario="churn"),
        Row("borrowed compute", replace(STEADY, learners=8, scenario="borrowed"), STEADY),
        Row("unequal speeds, K = M, waiting", _unequal("", mode="lockstep", overlap=2).trial, EXACT_H),
        _unequal("unequal speeds, K = M", quorum=4),
        _unequal("unequal speeds, K = 1, no grace", grace=0),
        _unequal("unequal speeds, K = 1, grace"),
        *(_varied(f"failures, {kind}", trial, scenario="failures") for kind, trial in SMALL.items()),
        *(_set(codec, upload_codec=codec, download_codec=codec) for codec in ("fp32", "bf16", "int8", "int2")),
        _set("the mean", merge="mean"),
    ],
    "tuning": [
        Row("no warm-up of H", EXACT_H, STEADY),
        _set("no warm-up of μ", outer_momentum=0.75),
        _set("the mean, η 0.7, μ 0.9", **DILOCO),
        _set("H 12", sync_every=12, warm_up_rounds=36),
        _set("P 8", fragments=8),
        _varied("8 steps in flight", flight=8),
    ],
    "live": [Row(kind, trial, _parallel(trial), live=True) for kind, trial in SHIPPED.items()],
}
