"""The study's tables: which runs each row compares."""

from dataclasses import dataclass, replace

from benchmarks.quality.trial import Trial

KINDS = ("gpt", "moe", "vit")
RATE_FACTORS = (0.5, 1, 2)
SHIPPED = {kind: Trial(kind, 4000, points=8) for kind in KINDS}
SMALL = {kind: Trial(f"small-{kind}", 6000) for kind in KINDS}
STEADY = SMALL["gpt"]
EIGHT = Trial("small-gpt", 12000, learners=8)
DILOCO = {"merge": "mean", "outer_lr": 0.7, "outer_momentum": 0.9}


@dataclass(frozen=True)
class Row:
    title: str
    trial: Trial
    against: Trial
    """If it is data-parallel, it runs at its best learning rate."""
    seeds: int = 1
    live: bool = False


def rates(trial: Trial) -> list[Trial]:
    return [replace(trial, lr=factor * trial.learning_rate) for factor in RATE_FACTORS]


def _parallel(trial: Trial) -> Trial:
    return replace(trial, parallel=True, settings={})


def _varied(title: str, seeds: int = 1, base: Trial = STEADY, **changes: object) -> Row:
    return Row(title, replace(base, **changes), base, seeds)


def _set(title: str, seeds: int = 1, **settings: object) -> Row:
    return _varied(title, seeds, settings=settings)


def _classic(interval: int, **settings: object) -> Row:
    """Lockstep with no overlap, and no compression but bf16, as the all-reduce has."""
    plain = {"mode": "lockstep", "sync_every": interval, "upload_codec": "bf16", "download_codec": "bf16"}
    title = f"H {interval}, {'the outer step of the paper' if settings else 'default outer step'}"
    return Row(title, replace(EIGHT, flight=0, settings=plain | settings), _parallel(EIGHT))


def _unequal(title: str, seeds: int, **settings: object) -> Row:
    return _varied(title, seeds, scenario="unequal", settings=settings)


TABLES = {
    "shipped": [Row(kind, trial, _parallel(trial)) for kind, trial in SHIPPED.items()],
    "small": [Row(trial.recipe, trial, _parallel(trial), 3) for trial in SMALL.values()],
    "classic": [
        *(_classic(interval) for interval in (24, 100, 500)),
        *(_classic(interval, **DILOCO) for interval in (100, 500)),
        Row("decoupled, defaults", EIGHT, _parallel(EIGHT)),
        Row("one learner alone", Trial(EIGHT.recipe, EIGHT.steps // 8, learners=1, parallel=True), _parallel(EIGHT)),
    ],
    "claims": [
        _varied("different data on each learner", clustered=True),
        _varied("half of the contributions lost", lost=0.5),
        _varied("learners come and go", 3, scenario="churn"),
        Row("borrowed compute", replace(STEADY, learners=8, scenario="borrowed"), STEADY, 3),
        _unequal("unequal speeds, K = M, waiting", 3, mode="lockstep", overlap=2),
        _unequal("unequal speeds, K = M", 3, quorum=4),
        _unequal("unequal speeds, K = 1, no grace", 1, grace=0),
        _unequal("unequal speeds, K = 1, grace", 3),
        *(_varied(f"failures, {kind}", 3, trial, scenario="failures") for kind, trial in SMALL.items()),
        *(_set(codec, 3, upload_codec=codec, download_codec=codec) for codec in ("fp32", "bf16", "int8", "int2")),
        _set("the mean", 3, merge="mean"),
    ],
    "tuning": [
        _set("no warm-up", outer_momentum=0.75),
        _set("the mean, η 0.7, μ 0.9", **DILOCO),
        *(_set(f"H {interval}", sync_every=interval) for interval in (12, 100)),
        _set("P 8", fragments=8),
        _set("α 0.5", keep_local=0.5),
        _varied("8 steps in flight", flight=8),
    ],
    "live": [Row(kind, trial, _parallel(trial), live=True) for kind, trial in SHIPPED.items()],
}
