"""CPU time on one core for encoding a change and for closing a round of 8 x 25M, beside the peers and the memory.

python -m benchmarks.kernels [--no-peers]
"""

import argparse
import os
import time
from collections.abc import Callable

import torch

from benchmarks.harness import print_table
from benchmarks.workload import build_model
from farflung.core.layout import Layout, plan_layout
from farflung.core.records import Merged, Stored
from farflung.core.settings import Settings
from farflung.core.wire import digest
from farflung.learner.tensors import ModelTensors
from farflung.numerics import changes as payloads
from farflung.numerics.merge import Source, measure
from farflung.numerics.outer import OuterState
from farflung.numerics.tapes import Tape
from farflung.numerics.values import Shape, Values

LEARNERS = 8


def cpu_s(work: Callable[[], object], repeats: int = 5, prepare: Callable[[], object] = lambda: None) -> float:
    """The least of several tries, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        prepare()
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times[1:])


def flatten(layout: Layout, index: int, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    flat = torch.zeros(layout.fragments[index].numel)
    for piece, span in layout.fragments[index].spans():
        flat[span] = tensors[layout.tensors[piece.tensor].name].view(-1)[piece.start : piece.stop]
    return flat


def closer(model: torch.nn.Module, changes: list[dict[str, torch.Tensor]]) -> Callable[[], None]:
    """All that a synchronizer computes for a version, from the hash of each download to the hashes in the record."""
    layout = plan_layout(ModelTensors(model).specs, 4)
    states, rounds = [], []
    for index in range(4):
        states.append(OuterState.at_rest(Shape(layout, index), Values(flatten(layout, index, model.state_dict()), [])))
        rounds.append([payloads.encode(flatten(layout, index, change), "int4") for change in changes])
    stored, share = Stored(key="", hash="", size=0), 1 / len(changes)
    merged = [Merged(learner="l", stored=stored, steps=20, tokens=1, weight=1, share=share, norm=1)] * len(changes)

    def close() -> None:
        for state, contributions in zip(states, rounds, strict=True):
            norms, sources = [], []
            for data in contributions:
                tape = Tape()
                digest(data)
                norms.append(measure(data, state.shape, [], tape))
                sources.append(Source(len(data), lambda tape=tape: tape, share))
            digest(state.step(Settings(), merged, sources, torch.stack(norms))[0])
            state.values.hash(), state.outer_hash()

    return close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    peers = not parser.parse_args().no_peers
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    torch.set_num_threads(1)
    model = build_model(24, 1024)
    changes = [{name: 1e-3 * torch.randn_like(t) for name, t in model.state_dict().items()} for _ in range(LEARNERS)]
    change = torch.cat([tensor.view(-1) for tensor in changes[0].values()])
    spare, millions = change.clone(), len(change) / 1e6
    encodes = {
        "Farflung int4 + zstd": cpu_s(lambda: payloads.encode(spare, "int4"), prepare=lambda: spare.copy_(change))
    }
    closes = {"Farflung: check, RDA, outer step, encode, hash": cpu_s(closer(model, changes))}
    add_s = cpu_s(lambda: spare.add_(change))
    if peers:
        from benchmarks.peers import merges

        closes["Flower: fp32 mean"] = cpu_s(merges.flower(changes), 3)
        encode, close = merges.gradientmail(model, changes)
        encodes["GradientMail 4-bit"] = cpu_s(encode, 3)
        closes["GradientMail: RDA, outer step, encode"] = cpu_s(close, 2)
    closes[f"memory limit: {LEARNERS} fp32 adds, at {12 * millions / add_s / 1e3:.0f} GB/s"] = LEARNERS * add_s
    for title, times in (("Encoding 25M parameters", encodes), ("Closing a round of 8 x 25M", closes)):
        ours = next(iter(times.values()))
        rows = [(name, f"{s:.3f}", f"{millions / s:.0f}", f"{s / ours:.2f}") for name, s in times.items()]
        print_table(title, ("system", "CPU s", "M parameters/s", "times Farflung's"), rows)


if __name__ == "__main__":
    main()
