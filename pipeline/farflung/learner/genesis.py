"""Version 0: supplying a run's initial weights, and recognising its frozen base."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch
import xxhash
from torch import Tensor

from farflung.learner.disk_cache import DiskCache
from farflung.learner.model import pretrained
from farflung.learner.model.frozen import SAMPLE, same_but_for_rounding
from farflung.learner.model.replica import Replica
from farflung.learner.model.saved_form import describe_folder
from farflung.learner.model.tensors import unwrap
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.ledger.snapshots import Spooled
from farflung.numerics.tensor_frames import as_bytes
from farflung.numerics.values import dtype_name, named_dtype
from farflung.schema import keys
from farflung.schema.errors import AccessError
from farflung.schema.layout import Layout, Piece, mismatch, plan_layout
from farflung.schema.records import Bundle, Fingerprint, Genesis, Part, Shaped
from farflung.schema.wire import pack
from farflung.transport.progress import Progress

log = logging.getLogger(__name__)

PART_BYTES = 64 << 20


class InitialWeights:
    """Every rank calls `offer` and `check_base`, and the I/O ranks share the work."""

    def __init__(self, replica: Replica, ledger: Ledger | None, cache: DiskCache, tokenizer: object) -> None:
        self._replica, self._ranks, self._maybe_ledger = replica, replica.ranks, ledger
        self._cache, self._tokenizer, self._has_offered = cache, tokenizer, False

    def offered(self, layout: Layout) -> bool:
        return self._has_offered and self._replica.layout == layout

    @property
    def _ledger(self) -> Ledger:
        assert self._maybe_ledger is not None, "only a rank that reaches the store is given transfers"
        return self._maybe_ledger

    def offer(self, name: str, extra_state: dict[str, bytes], waiting: Callable[[str], None]) -> Genesis:
        """Offer this model as the run's. Of several learners that do so at once, one wins, and all get its record."""
        replica, lead = self._replica, self._ranks.lead

        def plan() -> tuple[str, Layout]:
            settings, ignored = self._ledger.manifest.settings, replica.model.ignored.patterns
            layout = plan_layout(replica.shard_map.specs, settings.fragments, ignored, settings.merge == "isotropic")
            count = len(layout.fragments)
            log.info("uploading the initial weights: %s parameters in %d fragments", f"{layout.parameters:,}", count)
            return self._ranks.runtime.nonce(), layout

        nonce, layout = lead(plan)
        replica.use_layout(layout)
        self._has_offered = True
        hashes: list[str] = []
        progress = Progress(self._ranks.runtime, "uploading the initial weights' fragments")
        while len(hashes) < len(layout.fragments):
            if self._ranks.leads:
                progress.reach(len(hashes), len(layout.fragments))
            rival = lead(lambda: self._ledger.genesis())
            if rival:
                return rival
            hashes += self._upload_fragments(len(hashes), nonce)
        base, fingerprints = self._read_base(nonce)
        return lead(lambda: self._commit(name, nonce, hashes, base, fingerprints, extra_state, waiting))

    def _commit(
        self,
        name: str,
        nonce: str,
        hashes: list[str],
        base: Bundle,
        fingerprints: tuple[Fingerprint, ...],
        extra_state: dict[str, bytes],
        waiting: Callable[[str], None],
    ) -> Genesis:
        ledger, layout, model = self._ledger, self._replica.layout, unwrap(self._replica.model.roots[0])
        folder = describe_folder(model, layout.tensors, self._replica.shard_map.dtypes, self._tokenizer)
        genesis = Genesis(
            run=ledger.manifest.run,
            nonce=nonce,
            time=ledger.runtime.wall(),
            learner=name,
            layout=layout,
            hashes=tuple(hashes),
            base=base,
            fingerprints=fingerprints,
            extra_state=extra_state,
            files=pretrained.config_files(model),
            adapters=pretrained.adapters(model, layout.tensors),
            folder=ledger.put(keys.initial(nonce, "folder"), pack(folder)),
        )
        try:
            ledger.write_once(keys.GENESIS, genesis)
        except AccessError:  # a least-privilege learner cannot write commits
            ledger.upload(keys.initial(nonce, "proposal"), pack(genesis))
            while ledger.genesis() is None:
                waiting("a synchronizer to commit the initial weights")
                ledger.runtime.sleep(0.2)
        return ledger.require_genesis()

    def _upload_fragments(self, first: int, nonce: str) -> list[str]:
        """Those from `first` on, one for each I/O rank. Returns their hashes."""
        replica, fragments = self._replica, self._replica.layout.fragments
        indices = dict(zip(replica.io_ranks, range(first, len(fragments)), strict=False))
        wanted = {rank: (*fragments[index].pieces, *fragments[index].buffers) for rank, index in indices.items()}
        flats, own = replica.read(wanted, exact=False), indices.get(self._ranks.rank)
        digest = self._ranks.agree(lambda: None if own is None else self._upload_fragment(own, flats, nonce))
        by_rank = self._ranks.all_gather(digest)
        return [by_rank[rank] for rank in indices]

    def _upload_fragment(self, index: int, flats: list[Tensor], nonce: str) -> str:
        layout, values = self._replica.layout, self._replica.shapes[index].empty()
        for piece, span in layout.fragments[index].spans():
            values.parameters[span] = flats.pop(0)
            if not all(bound.isfinite() for bound in values.parameters[span].aminmax()):
                raise mismatch([f"tensor {layout.tensors[piece.tensor].name!r} is not finite, so cannot start a run"])
        values.buffers = flats
        Spooled(values).upload(self._ledger, index, 0, nonce)
        self._cache.keep_values(index, 0, values)
        return values.hash()

    def _plan_base(self, shapes: Sequence[Shaped]) -> dict[int, list[tuple[Piece, ...]]]:
        """Each I/O rank's parts. A tensor goes whole to one, which can then hash it in order."""
        loads = dict.fromkeys(self._replica.io_ranks, 0)
        owners = []
        for shaped in shapes:
            rank = min(loads, key=loads.__getitem__)
            owners.append(rank)
            loads[rank] += bundles.nbytes(shaped)
        nothing = Shaped(shape=(0,), dtype="uint8")
        plans = {}
        for rank in loads:
            its_shapes = [shaped if owner == rank else nothing for shaped, owner in zip(shapes, owners, strict=True)]
            plans[rank] = bundles.plan_parts(its_shapes, PART_BYTES)
        return plans

    def _read_base(self, nonce: str | None) -> tuple[Bundle, tuple[Fingerprint, ...]]:
        """One pass over the frozen tensors that this learner does not ignore, in its own precision.

        With a `nonce`, they are stored too.
        """
        replica, specs, me = self._replica, self._replica.layout.tensors, self._ranks.rank
        frozen = [index for index, spec in enumerate(specs) if spec.role == "frozen" and index not in replica.skipped]
        shapes = tuple(Shaped(shape=specs[index].shape, dtype=dtype_name(replica.dtype(index))) for index in frozen)
        plans, stored = self._plan_base(shapes), []
        hashers = [xxhash.xxh3_128() for _ in frozen]
        samples: dict[int, list[float]] = {}
        for turn, batch in enumerate(zip_longest(*plans.values(), fillvalue=())):
            pieces = dict(zip(plans, batch, strict=True))
            flats = replica.read(
                {rank: [p.model_copy(update={"tensor": frozen[p.tensor]}) for p in its] for rank, its in pieces.items()}
            )
            for piece, flat in zip(pieces.get(me, ()), flats, strict=True):
                hashers[piece.tensor].update(as_bytes(flat).numpy().data)
                stride = specs[frozen[piece.tensor]].numel // SAMPLE | 1
                sample = flat[-piece.start % stride :: stride].double().nan_to_num().tolist()
                samples.setdefault(piece.tensor, []).extend(sample)
            key = nonce and keys.initial(nonce, f"base-{turn * self._ranks.size + me:06d}")
            stored += self._ranks.agree(partial(self._store_part, key, pieces.get(me, ()), flats))
        own = {number: (hashers[number].hexdigest(), sample) for number, sample in samples.items()}
        parts, prints = zip(*self._ranks.all_gather([stored, own]), strict=True)
        found = {number: one for theirs in prints for number, one in theirs.items()}
        listed = (found.get(number, (xxhash.xxh3_128().hexdigest(), ())) for number in range(len(frozen)))
        return (
            Bundle(tensors=shapes, parts=tuple(part for theirs in parts for part in theirs)),
            tuple(Fingerprint(hash=digest, sample=tuple(sample)) for digest, sample in listed),
        )

    def _store_part(self, key: str | None, pieces: tuple[Piece, ...], flats: list[Tensor]) -> list[Part]:
        if not key or not pieces:
            return []
        return [Part(ref=self._ledger.put(key, bundles.encode_part(flats)), pieces=pieces)]

    def check_base(self, genesis: Genesis) -> None:
        base, fingerprints = self._read_base(None)
        specs, ignored = [spec for spec in genesis.layout.tensors if spec.role == "frozen"], self._replica.model.ignored
        stored = [pair for pair in zip(specs, genesis.fingerprints, strict=True) if not ignored.covers(pair[0])]
        different = []
        for (spec, theirs), local, ours in zip(stored, base.tensors, fingerprints, strict=True):
            dtypes = [named_dtype(spec.dtype), named_dtype(local.dtype)]
            same = ours.hash == theirs.hash
            if spec.dtype != local.dtype and all(dtype.is_floating_point for dtype in dtypes):
                here, there = (torch.tensor(found.sample, dtype=torch.float64) for found in (ours, theirs))
                same = same_but_for_rounding(here, there, dtypes)
            if not same:
                different.append(f"frozen tensor {spec.name!r} has other values here than in the run")
        if different:
            raise mismatch(different[:3])
