"""Records of formats 1 and 2, converted as the ledger reads them. No other code knows what those formats were.

Nothing stored is rewritten. An old run trains on by appending records of the present format to its chains.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, TypeVar

from farflung.schema import keys
from farflung.schema.control import AdminRecord, ControlState
from farflung.schema.data import DataPlan, LeaseTable
from farflung.schema.errors import CorruptError
from farflung.schema.records import Commit, Genesis, Manifest, OptimizerSave, Save
from farflung.schema.settings import Settings
from farflung.schema.spans import Spans, difference, union
from farflung.schema.wire import FORMAT, MAX_RECORD_BYTES, Body, Frozen, unpack_map
from farflung.transport.store.interface import Store

R = TypeVar("R", bound=Frozen)

FORMAT_1_SETTINGS = {
    "outlier_ratio": 10.0,
    "auto_sync_every": False,
    "carry": 0.0,
    "outer_schedule": "fixed",
    "checkpoint_every_tokens": None,
    "save_precision": "exact",
}
"""The settings that format 1 lacks, where their defaults would change its behaviour."""

_OLD_DEFAULTS = {"merge": "rda", "keep_versions": 30, "save_precision": "bf16"}
_NEW_DEFAULTS_IN_FORMAT_2 = (*FORMAT_1_SETTINGS, "upload_codec", "download_codec", "snapshot_every", "save_every")


class _Records(Protocol):
    """The ledger that is reading."""

    store: Store
    manifest: Manifest

    def read(self, key: str, kind: type[R]) -> R | None: ...
    def chain_end(self, key: Callable[[int], str], known: int) -> int: ...
    def admin_record(self, position: int) -> AdminRecord: ...
    def control(self) -> ControlState: ...


class _DataRecord(Frozen):
    """Format 2 kept what was trained in a chain of its own, and not in the commits."""

    TAG = "Data"
    state: dict[str, Any]


def _data_key(number: int) -> str:
    return f"claims/_data/{number:012d}"


class Migration:
    def __init__(self, ledger: _Records) -> None:
        self._ledger = ledger
        self._data_state = cache(self._read_data_state)
        self._last_data_record = cache(lambda: ledger.chain_end(_data_key, 0))

    def upgrade(self, kind: type[Frozen], body: Body) -> Body:
        if kind is Manifest:
            return _manifest(body)
        if kind is Genesis:
            return body | {"work": {"tokens": body.get("useful_tokens") or body.get("tokens", 0)}}
        if kind is Commit:
            return body | {"work": self._work(body)}
        if kind is AdminRecord:
            return self._admin_record(body)
        if kind is OptimizerSave:
            return body | {"generation": self._generation_of_saves()}
        if kind is Save:
            initial = [_initial_state(state) for state in body["states"]]
            return body | {"generation": self._generation_of_saves(), "initial": initial}
        return body

    def first_lease_table(self) -> LeaseTable | None:
        """An old run keeps its data set and its order."""
        state = self._data_state(self._last_data_record()) if self._ledger.manifest.format < FORMAT else None
        return LeaseTable(plan=DataPlan(**state["plan"]), repeats=state["repeats"]) if state else None

    def saves_of(self) -> tuple[str | None, ...]:
        """What may stand for the run in the key of one of its saves. In format 1, nothing did."""
        manifest = self._ledger.manifest
        return (manifest.run, None) if manifest.format == 1 else (manifest.run,)

    def _read_data_state(self, number: int) -> Body | None:
        for earlier in range(number, 0, -1):
            with suppress(CorruptError):
                record = self._ledger.read(_data_key(earlier), _DataRecord)
                return record.state if record else None
        return None

    def _examples(self, data_record: int) -> Spans:
        """All that had been handed out and was in no lease, trained or not."""
        state = self._data_state(data_record)
        if state is None:
            return ()
        leased = [spans for lease in state["leases"].values() for spans in (lease["untrained"], lease["unmerged"])]
        return difference(union([(0, state["cursor"])]), state["returned"], *leased)

    def _work(self, commit: Body) -> Body:
        """The examples are right for a fragment's newest commit. For an older one, its checkpoint says."""
        count = commit["tally"].get("useful") or commit["tally"]
        examples = self._examples(self._last_data_record())
        state = self._data_state(self._last_data_record())
        if state and state["epoch"] < commit["epoch"]:  # no learner has taken the chain back yet
            rollback = self._ledger.admin_record(commit["epoch"]).control.rollback
            examples = rollback.examples if rollback else ()
        learners = {name: (incarnation, tokens, 0) for name, (incarnation, tokens) in count["counted"].items()}
        return {"tokens": count["total"], "examples": examples, "learners": learners}

    def _admin_record(self, record: Body) -> Body:
        control, action = record["control"], record["change"]
        counts_merged = control["settings"].get("budget_counts") == "merged"
        control["settings"] = FORMAT_1_SETTINGS | control["settings"]
        for checkpoint in (*control["checkpoints"].values(), control["rollback"], action["checkpoint"]):
            if checkpoint:
                checkpoint["examples"] = self._examples(checkpoint.get("data_record", 0))
        if action["action"] == "set":
            action["tokens"] = control["useful_tokens" if counts_merged else "tokens"]
            action["settings"].pop("budget_counts", None)
            if "sync_every" in action["settings"]:  # which used to end the warm-up
                action["settings"]["warm_up_rounds"] = control["settings"]["warm_up_rounds"]
        return record

    def _generation_of_saves(self) -> int:
        """Old saves do not say. They are taken to be from after any old rollback, and are from before any new one."""
        generation = self._ledger.control().generation
        if generation == 0:
            return 0
        envelope = unpack_map(self._ledger.store.get(keys.admin_record(generation), MAX_RECORD_BYTES))
        return generation if envelope.get("format") != FORMAT else 0


def _manifest(body: Body) -> Body:
    settings = Settings.model_validate(FORMAT_1_SETTINGS | body["settings"])
    chosen = set(settings.differences(Settings())) - {"earlier_rounds"}
    chosen -= {key for key, value in _OLD_DEFAULTS.items() if getattr(settings, key) == value}
    if body.get("format", 1) == 1:
        chosen -= set(_NEW_DEFAULTS_IN_FORMAT_2)
    if not settings.auto_sync_every and not settings.warm_up_rounds:  # which came with a number for H
        chosen.discard("warm_up_rounds")
    return body | {"settings": settings, "chosen": sorted(chosen)}


def _initial_state(state: bytes) -> bytes:
    """How the script began, as far as a save shows: with the same hyperparameters, at its schedulers' base rates."""
    from farflung.numerics.state_dicts import pack_tree, unpack_tree  # only a save needs torch

    def base_rates(scheduler: Any) -> Body:
        if not isinstance(scheduler, dict):
            return {}
        rates = {"base_lrs": scheduler.get("base_lrs")}
        return rates | {"_schedulers": [base_rates(part) for part in scheduler.get("_schedulers", ())]}

    packed, optimizers = unpack_tree(state)
    objects = {name: unpack_tree(data) for name, data in packed.items()}
    if any(isinstance(one, dict) and "num_bad_epochs" in one for one in objects.values()):  # it hides the first rate
        optimizers = [[group | {"lr": None} for group in groups] for groups in optimizers]
    return pack_tree([{name: base_rates(one) for name, one in objects.items()}, optimizers])
