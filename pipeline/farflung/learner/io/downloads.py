"""From the store to a fragment's published copy: fetching an update or a whole version, and applying it."""

from functools import partial
from weakref import WeakKeyDictionary

from farflung.learner.io.carrier import Carrier
from farflung.learner.io.coder import Coder
from farflung.learner.io.reporting import Tell, awaited_jobs
from farflung.learner.model.replica import Replica
from farflung.learner.ranks.marshalling import Handle
from farflung.ledger.ledger import UNREADABLE
from farflung.numerics.checksums import MODULUS
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Apply, Download
from farflung.schema import keys
from farflung.schema.errors import FarflungError
from farflung.schema.records import Commit

THREADS = 4
FAR_BEHIND = 24
"""Beyond this many versions, a snapshot and the updates after it are the smaller download."""


def _is_sound(checks: list[int | str | None], commit: Commit) -> bool:
    """Of a record without a checksum, several ranks can check only the update's own hash, as fetching it did."""
    if len(checks) == 1 or None in checks:
        return checks == [commit.hash]
    return commit.checksum in (None, sum(int(check or 0) for check in checks) % MODULUS)


class Downloads:
    def __init__(self, replica: Replica, carrier: Carrier, coder: Coder, tell: Tell) -> None:
        self._replica, self._carrier, self._coder, self._tell = replica, carrier, coder, tell
        self._ledger, self._calls = carrier.ledger, replica.calls
        self._sizes: WeakKeyDictionary[Handle, int] = WeakKeyDictionary()
        threads = max(THREADS, min(len(replica.carriers), len(replica.shares)))
        self._fetching = awaited_jobs(self._ledger.runtime, "download", threads, tell, "download")
        self._applying = awaited_jobs(self._ledger.runtime, "apply", 1, tell, "download")

    def download(self, action: Download) -> None:
        self._fetching.submit(partial(self._download, action))

    def _download(self, action: Download) -> None:
        try:
            event = self._load(action.fragment) if action.have is None else self._fetch(action, action.have + 1)
        except FarflungError as error:
            event = e.DownloadFailed(action.fragment, error, lasting=isinstance(error, UNREADABLE))
        self._tell(event)

    def _fetch(self, action: Download, version: int) -> e.DownloadEvent:
        ledger, index, newest, commit = self._ledger, action.fragment, action.target, None
        if action.ask_store and ledger.store.exists(keys.commit(index, version)):
            newest = max(newest, ledger.newest_version(index, version))
        try:
            if newest < version or (commit := action.record or ledger.commit(index, version)) is None:
                return e.NothingNew(index)
            if commit.update is not None and newest - version < FAR_BEHIND:
                update, rank = self._calls.handles.new(), self._replica.shares[index].carrier
                self._sizes[update] = self._calls.on(rank, self._carrier.fetch, commit, update)
                return e.Fetched(commit, update, self._sizes[update], newest)
        except UNREADABLE:
            pass  # cleaned up, damaged or forbidden; a snapshot may get us past it
        return self._load(index, commit)

    def _load(self, index: int, passed: Commit | None = None) -> e.DownloadEvent:
        published = self._calls.handles.new()
        head, size = self._calls.on(self._replica.shares[index].carrier, self._carrier.load, index, published)
        return e.Loaded(head, published, size, passed)

    def apply(self, action: Apply) -> None:
        self._applying.submit(partial(self._apply, action))

    def _apply(self, action: Apply) -> None:
        index, calls = action.commit.fragment, self._calls
        sound = _is_sound(calls.everywhere(self._coder.apply, index, action.update, action.published), action.commit)
        drift = (*action.drift, action.update) if action.drift is not None and sound else ()
        if len(drift) > 1 and sum(self._sizes[update] for update in drift) > (
            numel := self._replica.shapes[index].numel
        ):
            calls.everywhere(self._coder.fold, index, drift, folded := calls.handles.new())
            drift, self._sizes[folded] = (folded,), numel
        self._tell(e.Applied(index, sound, drift))

    def stop(self, wait_s: float) -> None:
        self._fetching.stop(wait_s)
        self._applying.stop(wait_s)
