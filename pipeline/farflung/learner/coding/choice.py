"""Where a rank codes its share. Each rank chooses for itself, since the bytes are the same either way."""

import logging
import os
from importlib.util import find_spec

import torch

from farflung.learner.coding.host import HostCoder
from farflung.learner.coding.isotropic import Isotropic, SideStreamIsotropic, own_fragments
from farflung.learner.model.replica import Replica
from farflung.numerics.codecs import CODECS
from farflung.numerics.codecs.integers import Integers
from farflung.numerics.pseudo_gradient import ROUNDINGS
from farflung.schema.errors import UsageError
from farflung.schema.settings import Settings

log = logging.getLogger(__name__)

SHARE_OF_FREE = 0.2
"""The most that coding takes of the GPU memory that is left for activations, whose size nobody knows at `join`."""
STATE_COPIES = 2
"""Of the parameters, in an optimizer that has not stepped yet, as in Adam."""


def choose_coders(replica: Replica, settings: Settings) -> tuple[HostCoder, Isotropic]:
    place = os.environ.get("FARFLUNG_CODING", "").strip().lower() or "auto"
    if place not in ("auto", "cpu", "gpu"):
        raise UsageError(f"FARFLUNG_CODING is {place!r}; it must be auto, cpu or gpu")
    if not replica.staging.staged:
        return HostCoder(replica), Isotropic(replica)
    evens_out = settings.merge == "isotropic" and replica.isotropy.operations > 0 and bool(own_fragments(replica))
    coders = None if place == "cpu" else _on_gpu(replica, settings, evens_out, whatever_it_takes=place == "gpu")
    return coders or (HostCoder(replica), SideStreamIsotropic(replica) if evens_out else Isotropic(replica))


def _obstacle(replica: Replica, settings: Settings) -> str:
    dtypes = {replica.dtype(piece.tensor) for share in replica.shares for piece in share.fragment.pieces}
    for name in (settings.upload_codec, settings.download_codec):
        if not (isinstance(codec := CODECS[name], Integers) and codec.reproducible):
            return f"there are no kernels for {name}"
    if any(dtype.itemsize < 4 and dtype not in ROUNDINGS for dtype in dtypes):
        return "there are no kernels for weights of 8 bits"
    if not settings.carries:
        return "the run has no carry, so it adopts whole versions"
    return "" if find_spec("triton") else "Triton is not installed"


def _left_for_activations(replica: Replica) -> int:
    device, places = replica.device, replica.model.places
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    weights = sum(
        places[spec.name].local_shard().local.nbytes for spec in replica.model.specs if spec.role == "trainable"
    )
    return free - weights * (1 + STATE_COPIES * replica.optimizers.empty)  # the gradients are yet to come too


def _on_gpu(
    replica: Replica, settings: Settings, evens_out: bool, whatever_it_takes: bool
) -> tuple[HostCoder, Isotropic] | None:
    rank = replica.ranks.rank
    if obstacle := _obstacle(replica, settings):
        log.info("rank %d codes on the CPU, since %s", rank, obstacle)
        return None
    try:
        from farflung.learner.coding import device, device_isotropic

        needed = device.device_bytes(replica) + evens_out * device_isotropic.device_bytes(replica)
        if not whatever_it_takes and needed > SHARE_OF_FREE * _left_for_activations(replica):
            text = "rank %d codes on the CPU, since its GPU can hardly spare %.1f GB; FARFLUNG_CODING=gpu takes them"
            log.info(text, rank, needed / 1e9)
            return None
        device.try_kernels(replica.device, {settings.upload_codec, settings.download_codec})
        isotropic = device_isotropic.DeviceIsotropic(replica) if evens_out else Isotropic(replica)
        coder = device.DeviceCoder(replica)
    except Exception as error:  # Triton has no one class for a missing compiler, an old card or a wrong release
        log.warning("rank %d codes on the CPU, which is slower, since it cannot on its GPU: %s", rank, error)
        return None
    text = "rank %d codes on its GPU, in %.1f GB; if training then runs out of memory, set FARFLUNG_CODING=cpu"
    log.log(logging.WARNING if replica.ranks.leads and needed > 1e9 else logging.INFO, text, rank, needed / 1e9)
    return coder, isotropic
