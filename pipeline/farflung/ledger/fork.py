"""Starting a new run from a version of another. The two share no object, so either may be deleted."""

from collections.abc import Mapping, Sequence
from typing import Any

from farflung.ledger import bundles, versions
from farflung.ledger.checkpoints import published, published_work, standing
from farflung.ledger.folder import MAX_FOLDER_BYTES
from farflung.ledger.inventory import FOLDERS
from farflung.ledger.journal.scores import resolve
from farflung.ledger.leases import newest_leases
from farflung.ledger.ledger import Ledger, clear_remains, create_record, new_manifest, require_create_only
from farflung.ledger.saves import read_extra_state
from farflung.ledger.snapshots import Spooled
from farflung.numerics.values import FragmentShape
from farflung.protocol.work import work_in
from farflung.schema import keys
from farflung.schema.control import AdminAction, AdminRecord, ControlState, apply_action
from farflung.schema.errors import ConflictError, UsageError
from farflung.schema.frames import size_limit
from farflung.schema.records import Bundle, Commit, Genesis, PayloadRef
from farflung.schema.settings import Settings, parse_settings
from farflung.schema.spans import intersection
from farflung.schema.wire import Frozen
from farflung.transport.progress import Progress
from farflung.transport.store.interface import MissingError, Store


def fork(source: Ledger, store: Store, checkpoint: str | None, changes: Mapping[str, Any], author: str) -> Ledger:
    """It holds one fragment in memory at a time. Until its last write, `store` holds no run."""
    runtime, checkpoint = source.runtime, checkpoint and resolve(source, checkpoint)
    commits = published(source, checkpoint) if checkpoint else standing(source)
    settings = _settings(source, commits, changes)
    _require_room(source, store, settings)
    manifest = new_manifest(settings, runtime).model_copy(update={"outer_dtype": source.manifest.outer_dtype})
    try:
        genesis = _copy(source, store, commits, manifest.run, checkpoint)
    except MissingError as error:
        raise ConflictError(
            f"{error}, so that version cannot be forked; if the run is live, clean-up was faster than the copy: "
            "pin a version with `farflung checkpoint NAME`, and fork that"
        ) from error
    what = f"checkpoint {checkpoint}" if checkpoint else f"version {commits[0].version}"
    action = AdminAction(
        action="fork",
        tokens=genesis.work.tokens,
        reason=f"from {what} of run {source.manifest.run} in {source.store.url}",
    )
    first = AdminRecord(
        run=manifest.run,
        nonce=runtime.nonce(),
        time=runtime.wall(),
        author=author,
        admin_action=action,
        control=apply_action(ControlState(settings=settings), action),
    )
    # The manifest comes last, or a learner that is waiting for this store could supply other weights.
    manifest = manifest.model_copy(update={"time": runtime.wall()})
    records: dict[str, Frozen] = {keys.GENESIS: genesis, keys.admin_record(1): first, keys.MANIFEST: manifest}
    _publish(store, settings, records)
    ledger = Ledger(store, runtime)
    for key, record in records.items():
        ledger.keep_spare(key, record)
    return ledger


def _settings(source: Ledger, commits: Sequence[Commit], changes: Mapping[str, Any]) -> Settings:
    old = source.control().settings
    values = old.model_dump(include=set(Settings.model_fields))
    values["earlier_rounds"] += min(commit.version for commit in commits)
    created_without = source.manifest.settings.checkpoint_every_tokens is None
    if (
        created_without
        and old.checkpoint_every_tokens is None
        and "checkpoint_every_tokens" not in source.manifest.chosen
    ):
        del values["checkpoint_every_tokens"]
    if "mode" in changes and parse_settings({"mode": changes["mode"]}).mode != old.mode:
        del values["warm_up_rounds"], values["auto_sync_every"]
    elif "sync_every" in changes:
        del values["auto_sync_every"]
    new = parse_settings(values | dict(changes))
    for key, present in (("fragments", len(commits)), ("outer_optimizer", old.outer_optimizer)):
        if getattr(new, key) not in (None, present, getattr(old, key)):
            raise UsageError(
                f"a fork keeps {key} = {present}, since the outer state depends on it; to change it, export the "
                "weights and start a new run from them"
            )
    return new


def _require_room(source: Ledger, store: Store, settings: Settings) -> None:
    if any(f"{store.url}/".startswith(f"{source.store.url}/{folder}/") for folder in FOLDERS):
        raise UsageError(f"{store.url} lies among the objects of the run that is forked; choose a store beside it")
    if store.exists(keys.MANIFEST):
        raise _taken(store)
    clear_remains(store)
    require_create_only(store, settings, source.runtime)


def _taken(store: Store) -> ConflictError:
    return ConflictError(f"{store.url} already holds a run; choose another store, or `farflung delete` that one")


def _copy(source: Ledger, store: Store, commits: Sequence[Commit], run: str, checkpoint: str | None) -> Genesis:
    old, nonce = source.require_genesis(), source.runtime.nonce()

    def copy(commit: Commit) -> str:
        state = versions.outer_at(source, commit, FragmentShape(old.layout, commit.fragment))
        Spooled.of(state).send(store.put, commit.fragment, 0, nonce)
        return state.outer_hash()

    outer_hashes = tuple(map(copy, Progress(source.runtime, "copying the fragments").through(commits)))
    pinned = source.control().checkpoint(checkpoint) if checkpoint else None
    done = work_in(commits)
    examples = pinned.examples if pinned else intersection(done.examples, published_work(source).examples)
    _, table = newest_leases(source)
    inherited = {
        "hashes": tuple(commit.hash for commit in commits),
        "outer_hashes": outer_hashes,
        "base": _copy_base(source, store, old.base, nonce),
        "folder": old.folder
        and _copy_payload(source, store, old.folder, keys.initial(nonce, "folder"), MAX_FOLDER_BYTES),
        "work": done.model_copy(update={"examples": examples}),
        "plan": table.plan if table else old.plan,
        "extra_state": read_extra_state(source, commits, pinned),
    }
    return old.model_copy(update={"run": run, "nonce": nonce, "time": source.runtime.wall()} | inherited)


def _copy_base(source: Ledger, store: Store, base: Bundle, nonce: str) -> Bundle:
    limit, parts = size_limit(sum(map(bundles.nbytes, base.tensors)), len(base.tensors)), []
    for number, part in enumerate(base.parts):
        ref = _copy_payload(source, store, part.ref, keys.initial(nonce, f"base-{number:06d}"), limit)
        parts.append(part.model_copy(update={"ref": ref}))
    return base.model_copy(update={"parts": tuple(parts)})


def _copy_payload(source: Ledger, store: Store, ref: PayloadRef, key: str, limit: int) -> PayloadRef:
    store.put(key, source.get(ref, limit))
    return ref.model_copy(update={"key": key})


def _publish(store: Store, settings: Settings, records: Mapping[str, Frozen]) -> None:
    written: list[str] = []
    for key, record in records.items():
        if not create_record(store, settings, key, record):
            store.delete(written)
            raise _taken(store)
        written.append(key)
