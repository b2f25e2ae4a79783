"""One rank's share of a fragment, on its way round: capture, encode, upload; download, apply, prepare, adopt.

`coding` does the arithmetic. Each fragment has one *I/O rank* that joins the ranks' shares and talks to the store, so
the fragments use every node's link between them.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from farflung.learner.coding.host import HostBuffer, HostCoder
from farflung.learner.coding.isotropic import Isotropic
from farflung.learner.disk_cache import DiskCache
from farflung.learner.model.replica import Replica
from farflung.learner.ranks import messages as m
from farflung.learner.ranks.jobs import RankJobs
from farflung.ledger import versions
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.soundness import fetch_update, snapshot_commits
from farflung.numerics import dealing
from farflung.numerics.checksums import checksum
from farflung.numerics.memory import zeros
from farflung.numerics.values import FragmentValues
from farflung.protocol.learner import actions as a
from farflung.protocol.learner import events as e
from farflung.protocol.learner.replica import TRANSFERS
from farflung.schema import keys
from farflung.schema.errors import CorruptError, FarflungError
from farflung.schema.layout import BLOCK
from farflung.schema.records import Commit
from farflung.transport.runtime import stop_all

FAR_BEHIND = 24
"""Beyond this many versions, a snapshot and the updates after it are the smaller download."""
STRETCH_BLOCKS = 1 << 12
"""A whole version goes to the other ranks 1 MiB at a time."""


class Exchange:
    """`ledger` is None on a rank that cannot reach the store. So many `buffers` are made now, and not in a step."""

    def __init__(
        self,
        replica: Replica,
        ledger: Ledger | None,
        cache: DiskCache,
        name: str,
        coders: tuple[HostCoder, Isotropic],
        buffers: int,
    ) -> None:
        self._replica, self._ranks, self._maybe_ledger, self._name = replica, replica.ranks, ledger, name
        self._cache, (self._coder, self._isotropic) = cache, coders
        self._spare_buffers = [self._new_buffer() for _ in range(buffers)]
        for buffer in self._spare_buffers:
            replica.staging.pin(id(buffer), buffer.memory)
        self._ranks.attend_device = self._isotropic.attend
        self._payload_shares: dict[int, dict[int, bytes]] = defaultdict(dict)
        self._shares_lock = threading.Lock()
        self._coding = RankJobs(self._ranks, "encode", 1, "upload")
        self._uploads = RankJobs(self._ranks, "upload", TRANSFERS, "upload")
        self._downloads = RankJobs(self._ranks, "download", TRANSFERS, "download")
        self._loads = RankJobs(self._ranks, "load", 1 if self._ranks.size > 1 else TRANSFERS, "download")
        self._applying = RankJobs(self._ranks, "apply", 1, "download")

    @property
    def _ledger(self) -> Ledger:
        assert self._maybe_ledger is not None, "only a rank that reaches the store is given transfers"
        return self._maybe_ledger

    def stop(self, coding_s: float) -> None:
        """A transfer may hang, so it is not waited for long."""
        self._isotropic.stop()
        transfers = (self._uploads, self._downloads, self._loads, self._applying)
        stop_all((jobs.queue for jobs in transfers), self._ranks.runtime, 0.25)
        self._coding.queue.stop(coding_s)

    def _done(self, job: int, event: e.Event | None) -> None:
        """For a job in which every rank has a part."""
        self._ranks.report(m.Report(job, event, self._ranks.size))

    def _done_alone(self, job: int, event: e.Event) -> None:
        self._ranks.report(m.Report(job, event, 1))

    def _new_buffer(self) -> HostBuffer:
        return HostBuffer(zeros(self._replica.largest_share).zero_())

    def _buffer(self, handle: m.Handle) -> HostBuffer:
        if handle.local is None:
            try:
                handle.local = self._spare_buffers.pop()
            except IndexError:
                handle.local = self._new_buffer()
        buffer: HostBuffer = handle.local
        return buffer

    def receive(self, share: m.Share) -> None:
        """From another rank, on the thread that listens to it."""
        match share:
            case m.PayloadShare():
                self._collect(share)
            case m.UpdateShare(job, into, data):
                into.local = data
                self._done(job, None)
            case m.VersionShare():
                self._fill(share)

    # Out of the model, and up.

    def capture(self, job: int, action: a.Capture) -> None:
        buffer, staging = self._buffer(action.buffer), self._replica.staging
        staging.pin(id(buffer), buffer.memory)
        self._coder.capture(action, buffer)
        buffer.released = staging.wait
        self._coding.submit(job, partial(self._encode, job, action))

    def _encode(self, job: int, action: a.Capture) -> None:
        buffer = action.buffer.local
        buffer.released()
        compress = action.final and self._ranks.size == 1  # or else the I/O rank does
        action.payload.local, action.error.local = self._coder.encode(action, buffer, compress)
        self._done(job, e.Encoded(action.fragment, action.serial))

    def upload(self, job: int, action: a.Upload) -> None:
        io_rank = self._replica.shares[action.fragment].io_rank
        share = m.PayloadShare(job, replace(action, payload=None), self._ranks.rank, action.payload.local)
        if io_rank == self._ranks.rank:
            self._collect(share)
        else:
            self._uploads.submit(job, partial(self._ranks.send, [io_rank], share, wait=True))

    def _collect(self, share: m.PayloadShare) -> None:
        with self._shares_lock:
            self._payload_shares[share.job][share.rank] = share.data
            complete = len(self._payload_shares[share.job]) == self._ranks.size
        if complete:
            self._uploads.submit(share.job, partial(self._upload, share.job, share.action))

    def _upload(self, job: int, action: a.Upload) -> None:
        index, serial, base = action.fragment, action.serial, action.base
        payload = self._join_shares(index, self._payload_shares.pop(job), compress=not action.isotropic_codec)
        if action.isotropic_codec:
            payload = self._isotropic.recode(index, payload, action.isotropic_codec)
        try:
            ref = self._ledger.put(keys.contribution(index, base, self._name, self._ranks.runtime.nonce()), payload)
        except FarflungError as error:
            self._done_alone(job, e.UploadFailed(index, serial, error))
        else:
            self._done_alone(job, e.Uploaded(index, serial, ref))

    def _join_shares(self, index: int, by_rank: dict[int, bytes], compress: bool) -> bytes:
        share, parts = self._replica.shares[index], [bytes(by_rank[rank]) for rank in sorted(by_rank)]
        if len(parts) == 1:
            return parts[0]
        return dealing.join(parts, share.owners, share.io_rank, self._replica.shapes[index], compress)

    # Down, and into the published copy.

    def download(self, job: int, action: a.Download) -> None:
        if self._replica.shares[action.fragment].io_rank != self._ranks.rank:
            return
        if action.have is None:
            self._submit_download(self._loads, job, action, partial(self._load, job, action, None))
        else:
            self._submit_download(self._downloads, job, action, partial(self._fetch, job, action, action.have + 1))

    def _submit_download(self, jobs: RankJobs, job: int, action: a.Download, work: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                work()
            except m.RankGoneError:
                raise
            except FarflungError as error:
                self._done_alone(job, e.DownloadFailed(action.fragment, error, isinstance(error, UNREADABLE)))

        jobs.submit(job, attempt)

    def _fetch(self, job: int, action: a.Download, version: int) -> None:
        ledger, index, newest = self._ledger, action.fragment, action.target
        if action.ask_store and ledger.store.exists(keys.commit(index, version)):
            newest = max(newest, ledger.newest_version(index, version))
        commit = update = None
        try:
            commit = (action.record or ledger.commit(index, version)) if newest >= version else None
            if commit is None:
                self._done_alone(job, e.NothingNew(index))
                return
            if commit.update is not None and newest - version < FAR_BEHIND:
                update = fetch_update(ledger, commit)
        except UNREADABLE:
            pass  # cleaned up, damaged or forbidden; a snapshot may get us past it
        if commit and update:
            self._deal_update(job, action, update)
            self._done(job, e.Fetched(commit, len(update), newest))
            self._cache.keep_update(commit, update, self._replica.shapes[index])
        else:
            self._submit_download(self._loads, job, action, partial(self._load, job, action, commit))

    def _deal_update(self, job: int, action: a.Download, update: bytes) -> None:
        share, ranks = self._replica.shares[action.fragment], self._ranks
        shares = [update]
        if ranks.size > 1:
            shares = dealing.deal(update, share.owners, ranks.size, ranks.rank, self._replica.shapes[action.fragment])
        for rank, data in enumerate(shares):
            if rank == ranks.rank:
                action.into.local = data
            else:
                ranks.send([rank], m.UpdateShare(job, action.into, data), wait=True)

    def _read_whole(self, action: a.Download) -> tuple[Commit, FragmentValues, int] | e.SnapshotOld:
        """The newest version, and the bytes that it took."""
        ledger, index, shape = self._ledger, action.fragment, self._replica.shapes[action.fragment]
        head = ledger.head(index)
        if cached := self._cache.values(head, shape):
            return head, *cached
        oldest = int(min(action.snapshot_of, head.version)) - 1  # one update is less than the wait is worth
        if oldest > 0 and not any(snapshot_commits(ledger, index, head.version, above=oldest - 1)):
            return e.SnapshotOld(index, head.version)
        head, whole = versions.newest(ledger, index, partial(versions.values_at, ledger, shape=shape), head)
        self._cache.keep_values(index, head.version, whole)
        return head, whole, sum(tensor.nbytes for tensor in whole.tensors())

    def _load(self, job: int, action: a.Download, passed: Commit | None) -> None:
        """With several ranks, one fragment at a time is held whole, while each rank is sent its share."""
        index, ranks, share = action.fragment, self._ranks, self._replica.shares[action.fragment]
        found = self._read_whole(action)
        if isinstance(found, e.SnapshotOld):
            self._done_alone(job, found)
            return
        head, whole, size = found
        action.into.local = whole
        if ranks.size > 1:
            rows = whole.parameters.view(-1, BLOCK).numpy()
            action.into.local = share.shape.empty()
            action.into.local.buffers = whole.buffers
            action.into.local.parameters.view(-1, BLOCK).numpy()[:] = rows[share.owners == ranks.rank]
            for rank in (rank for rank in range(ranks.size) if rank != ranks.rank):
                blocks = np.flatnonzero(share.owners == rank)
                for first in range(0, max(1, len(blocks)), STRETCH_BLOCKS):
                    values = rows[blocks[first : first + STRETCH_BLOCKS]].tobytes()
                    ranks.send([rank], m.VersionShare(job, index, action.into, first * BLOCK, values), wait=True)
        self._done(job, e.Loaded(head, size, passed))

    def _fill(self, stretch: m.VersionShare) -> None:
        if stretch.start == 0:
            stretch.into.local = self._replica.shares[stretch.fragment].shape.empty()
        parameters, values = stretch.into.local.parameters.numpy(), np.frombuffer(stretch.data, np.float32)
        parameters[stretch.start : stretch.start + len(values)] = values
        if stretch.start + len(values) == len(parameters):
            self._done(stretch.job, None)

    def apply(self, job: int, action: a.Apply) -> None:
        self._applying.submit(job, partial(self._apply, job, action))

    def _apply(self, job: int, action: a.Apply) -> None:
        index, share, values = action.fragment, self._replica.shares[action.fragment], action.published.local
        try:
            self._coder.apply(action)
        except CorruptError:
            self._done(job, e.Applied(index, None))
            return
        check = values.hash() if self._ranks.size == 1 else checksum(values.parameters, share.blocks.indices())
        folded_bytes = self._replica.shapes[index].numel
        folds = action.drift_bytes > folded_bytes
        if folds:
            action.update.local = self._coder.fold(action)
        self._done(job, e.Applied(index, check, folded_bytes * folds))

    # Into the model.

    def prepare(self, job: int, action: a.Prepare) -> None:
        def work() -> None:
            self._prepare(action)
            self._done(job, e.Prepared(action.fragment))

        self._coding.submit(job, work)

    def _prepare(self, action: a.Prepare) -> None:
        """Leave what an adoption must mix in in the action's buffer."""
        buffer = self._buffer(action.buffer)
        buffer.released()
        self._coder.prepare(action, buffer)

    def adopt(self, job: int, action: a.Adopt) -> None:
        if action.carry:
            if not action.prepared:
                self._prepare(action.carry)
            buffer, staging = action.carry.buffer.local, self._replica.staging
            staging.pin(id(buffer), buffer.memory)
            self._coder.adopt(action, buffer)
            buffer.released = staging.wait
        else:
            self._coder.adopt(action, None)
        self._done(job, e.Adopted(action.fragment))
