"""The time to encode a change and to close a round of 8 x 25M, on one core and on all, beside the peers.

python -m benchmarks.kernels [--no-peers]
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import print_table
from benchmarks.workload import build_model
from farflung.learner.model.tensors import ModelTensors
from farflung.numerics import deltas as payloads
from farflung.numerics.cores import Cores
from farflung.numerics.merge import Source, measure
from farflung.numerics.outer import OuterState
from farflung.numerics.values import FragmentShape, FragmentValues
from farflung.schema.frames import DecodedFrames
from farflung.schema.layout import Layout, plan_layout
from farflung.schema.records import Merged, PayloadRef
from farflung.schema.settings import Settings
from farflung.schema.wire import digest
from farflung.transport.machine import usable_cores

LEARNERS = 8
CODECS = (Settings().upload_codec, "int4", "dz0.9")


def best_s(work: Callable[[], object], repeats: int = 5, prepare: Callable[[], object] = lambda: None) -> float:
    """The least of several tries by the wall clock, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        prepare()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def flatten(layout: Layout, index: int, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    flat = torch.zeros(layout.fragments[index].numel)
    for piece, span in layout.fragments[index].spans():
        flat[span] = tensors[layout.tensors[piece.tensor].name].view(-1)[piece.start : piece.stop]
    return flat


def closer(model: torch.nn.Module, deltas: list[dict[str, torch.Tensor]], codec: str) -> Callable[[Cores], None]:
    """All that a synchronizer computes for a version, from the hash of each download to the hashes in the record."""
    layout = plan_layout(ModelTensors(model).specs, 4)
    states, rounds = [], []
    for index in range(4):
        states.append(
            OuterState.at_rest(
                FragmentShape(layout, index), FragmentValues(flatten(layout, index, model.state_dict()), [])
            )
        )
        rounds.append([payloads.encode(flatten(layout, index, change), codec) for change in deltas])
    ref, share = PayloadRef(key="", hash="", size=0), 1 / len(deltas)
    merged = [Merged(learner="l", ref=ref, steps=20, tokens=1, weight=1, share=share, norm=1)] * len(deltas)

    def check(data: bytes, state: OuterState) -> tuple[torch.Tensor, Source]:
        frames = DecodedFrames()
        digest(data)
        return measure(data, state.shape, [], frames, state.cores), Source(len(data), lambda: frames, share)

    def close(cores: Cores) -> None:
        """One fragment at a time. Its contributions are checked side by side, as the fetching threads do."""
        for state, contributions in zip(states, rounds, strict=True):
            state.cores = cores
            norms, sources = zip(*cores.run([partial(check, data, state) for data in contributions]), strict=True)
            digest(state.step(Settings(download_codec=codec), merged, sources, torch.stack(norms))[0])
            state.fingerprints()

    return close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    peers = not parser.parse_args().no_peers
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    torch.set_num_threads(1)
    model = build_model(24, 1024)
    deltas = [{name: 1e-3 * torch.randn_like(t) for name, t in model.state_dict().items()} for _ in range(LEARNERS)]
    change = torch.cat([tensor.view(-1) for tensor in deltas[0].values()])
    spare, millions = change.clone(), len(change) / 1e6
    encodes = {
        f"Farflung, {codec}": best_s(partial(payloads.encode, spare, codec), prepare=partial(spare.copy_, change))
        for codec in CODECS
    }
    closes = {}
    for codec in CODECS:
        close_on = closer(model, deltas, codec)
        for count in (usable_cores(), 1):
            closes[f"Farflung, {codec}, on {count} of the cores"] = best_s(partial(close_on, Cores(count)))
    add_s = best_s(lambda: spare.add_(change))
    if peers:
        from benchmarks.peers import merges

        closes["Flower: fp32 mean"] = best_s(merges.flower(deltas), 3)
        encode, close = merges.gradientmail(model, deltas)
        encodes["GradientMail 4-bit"] = best_s(encode, 3)
        closes["GradientMail: RDA, outer step, encode"] = best_s(close, 2)
    closes[f"memory limit: {LEARNERS} fp32 adds, at {12 * millions / add_s / 1e3:.0f} GB/s"] = LEARNERS * add_s
    for title, times in (("Encoding 25M parameters", encodes), ("Closing a round of 8 x 25M", closes)):
        ours = next(iter(times.values()))
        rows = [(name, f"{s:.3f}", f"{millions / s:.0f}", f"{s / ours:.2f}") for name, s in times.items()]
        print_table(title, ("system", "seconds", "M parameters/s", "times Farflung's"), rows)


if __name__ == "__main__":
    main()
