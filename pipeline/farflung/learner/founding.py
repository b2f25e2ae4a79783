"""Version 0: supplying a run's initial weights, and recognising its frozen base."""

import json
import logging
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from farflung.core import keys
from farflung.core.errors import AccessError
from farflung.core.layout import BLOCK, Layout, mismatch, plan_layout
from farflung.core.records import Bundle, Fingerprint, Genesis, Part, Shaped
from farflung.core.wire import pack
from farflung.learner.body import Body
from farflung.learner.tensors import unwrap
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.ledger.snapshots import Spooled
from farflung.numerics.frames import as_bytes
from farflung.numerics.values import named_dtype

log = logging.getLogger(__name__)

PART_BYTES = 64 << 20
SAMPLE = 32


def found(ledger: Ledger, body: Body, model: nn.Module, name: str, waiting: Callable[[str], None]) -> Genesis:
    """Offer this model as the run's. Of several learners that do so at once, one wins, and all get its record."""
    token, layout = ledger.runtime.token(), plan_layout(body.model.specs, ledger.manifest.settings.fragments)
    body.follow(pack(layout))
    log.info("uploading the initial weights: %s parameters in %d fragments", f"{layout.parameters:,}", len(body.shapes))
    hashes = []
    for index, (shape, fragment) in enumerate(zip(body.shapes, layout.fragments, strict=True)):
        if rival := ledger.genesis():
            return rival
        values = shape.empty()
        body.capture(index, out=values)()
        for piece, span in fragment.spans():
            values.parameters[span.stop : span.stop + -piece.numel % BLOCK].zero_()
            if not all(bound.isfinite() for bound in values.parameters[span].aminmax()):
                raise mismatch([f"tensor {layout.tensors[piece.tensor].name!r} is not finite, so cannot start a run"])
        hashes.append(values.hash())
        Spooled(values).upload(ledger, index, 0, token)
    base, fingerprints = _read_base(
        body,
        layout,
        lambda number, flats: ledger.put(keys.initial(token, f"base-{number:06d}"), bundles.encode_part(flats)),
    )
    genesis = Genesis(
        run=ledger.manifest.run,
        token=token,
        time=ledger.runtime.wall(),
        learner=name,
        layout=layout,
        hashes=tuple(hashes),
        base=base,
        fingerprints=fingerprints,
        files=_describing_files(unwrap(model)),
    )
    try:
        ledger.write_once(keys.GENESIS, genesis)
    except AccessError:  # a least-privilege learner cannot write commits
        ledger.store.put(keys.initial(token, "proposal"), pack(genesis))
        while ledger.genesis() is None:
            waiting("a synchronizer to commit the initial weights")
            ledger.runtime.sleep(0.2)
    return ledger.require_genesis()


def _read_base(
    body: Body, layout: Layout, store: Callable[[int, list[Tensor]], Any] | None = None
) -> tuple[Bundle, tuple[Fingerprint, ...]]:
    """One pass over the frozen tensors, in this learner's own precision."""
    frozen = [index for index, spec in enumerate(layout.tensors) if spec.role == "frozen"]
    local = {spec.name: spec for spec in body.model.specs}
    specs = [local[layout.tensors[index].name] for index in frozen]
    shapes = tuple(Shaped(shape=spec.shape, dtype=spec.dtype) for spec in specs)
    hashers, parts = [xxhash.xxh3_128() for _ in specs], []
    samples: list[list[float]] = [[] for _ in specs]
    for number, pieces in enumerate(bundles.plan_parts(shapes, PART_BYTES)):
        flats = body.read_model([(frozen[piece.tensor], piece.start, piece.stop) for piece in pieces])
        for piece, flat in zip(pieces, flats, strict=True):
            hashers[piece.tensor].update(as_bytes(flat).numpy().data)
            stride = specs[piece.tensor].numel // SAMPLE | 1
            samples[piece.tensor] += flat[-piece.start % stride :: stride].double().nan_to_num().tolist()
        if store:
            parts.append(Part(stored=store(number, flats), pieces=pieces))
    prints = (Fingerprint(hash=hasher.hexdigest(), sample=tuple(s)) for hasher, s in zip(hashers, samples, strict=True))
    return Bundle(tensors=shapes, parts=tuple(parts)), tuple(prints)


def check_base(body: Body, genesis: Genesis) -> None:
    base, fingerprints = _read_base(body, genesis.layout)
    specs = [spec for spec in genesis.layout.tensors if spec.role == "frozen"]
    different = []
    for spec, local, ours, theirs in zip(specs, base.tensors, fingerprints, genesis.fingerprints, strict=True):
        dtypes = [named_dtype(spec.dtype), named_dtype(local.dtype)]
        same = ours.hash == theirs.hash
        if spec.dtype != local.dtype and all(dtype.is_floating_point for dtype in dtypes):
            limits = [torch.finfo(dtype) for dtype in dtypes]
            here, there = (torch.tensor(found.sample, dtype=torch.float64) for found in (ours, theirs))
            same = torch.allclose(here, there, rtol=2 * max(f.eps for f in limits), atol=max(f.tiny for f in limits))
        if not same:
            different.append(f"frozen tensor {spec.name!r} has other values here than in the run")
    if different:
        raise mismatch(different[:3])


def _describing_files(model: Any) -> dict[Any, str]:
    """What `from_pretrained` needs beside the weights, so that an export needs nothing but the store."""
    if adapter := getattr(model, "peft_config", {}).get("default"):
        settings = adapter.to_dict() | {"inference_mode": True}
        return {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)}
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    kind = next((k for k in type(model).__mro__ if not k.__name__.startswith("FSDP")), type(model))
    config = json.loads(model.config.to_json_string()) | {"architectures": [kind.__name__]}
    files = {"config.json": json.dumps(config, indent=2)}
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string()
    return files
