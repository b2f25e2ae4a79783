"""Wall-clock time to a given held-out loss: Farflung, torchft, GradientMail and DDP, over the same shaped links.

    sudo .peers/bin/python -m benchmarks.race [--only TEXT]

It needs root, iproute2 and /dev/net/tun. The clock starts when the last learner takes its first step.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn.utils import vector_to_parameters

from benchmarks.harness import Site, print_table, processes
from benchmarks.race.learners import LEARNERS
from benchmarks.wan.network import HOME, Link, Region, regions
from farflung.ledger.ledger import Ledger
from farflung.schema.settings import parse_settings
from farflung.transport.urls import open_store
from farflung_services.recipes.catalog import load_recipe
from support.servers import MinioServer, RedisServer

LINKS = (Link("near", 50, 20), Link("middle", 20, 50), Link("far", 20, 100))
LEARNER = (sys.executable, "-m", "benchmarks.race.learners")


class Entrant(NamedTuple):
    title: str
    role: str
    flags: tuple[object, ...] = ()


def _outer(rate: float, momentum: float) -> tuple[object, ...]:
    return "--outer-lr", rate, "--outer-momentum", momentum, "--sync-every", 24


ENTRANTS = (
    Entrant("Farflung, default settings", "farflung"),
    Entrant("torchft, η 0.7, μ 0.9, overlap 8", "torchft", (*_outer(0.7, 0.9), "--delay", 8)),
    Entrant("torchft, η 0.9, μ 0.6, overlap 8", "torchft", (*_outer(0.9, 0.6), "--delay", 8)),
    Entrant("torchft, η 0.9, μ 0.6, no overlap", "torchft", (*_outer(0.9, 0.6), "--delay", 0)),
    Entrant("GradientMail, η 0.7, μ 0.9", "gradientmail", _outer(0.7, 0.9)),
    Entrant("GradientMail, η 0.7, μ 0.5", "gradientmail", _outer(0.7, 0.5)),
    Entrant("DDP, fp16 gradients", "ddp"),
)


class Track:
    """The weights that the learners have noted down. Their mean at a moment stands for the model at that moment."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._recipe = folder, load_recipe("gpt")
        self._model = self._recipe.build_model()

    def _notes(self) -> list[list[tuple[float, int, Path]]]:
        folders = (self._folder / str(number) for number in range(LEARNERS))
        return [
            sorted((float(p.stem.split("-")[0]), int(p.stem.split("-")[1]), p) for p in folder.glob("*.weights"))
            for folder in folders
        ]

    def began_at(self) -> float | None:
        notes = self._notes()
        return max(own[0][0] for own in notes) if all(notes) else None

    def at(self, moment: float) -> tuple[float, int]:
        """The held-out loss, and the fewest steps that any learner has taken."""
        latest = [max(note for note in own if note[0] <= moment) for own in self._notes()]
        mean = torch.stack([load_file(path)["weights"] for _, _, path in latest]).mean(0)
        vector_to_parameters(mean, self._model.parameters())
        return self._recipe.evaluate(self._model)["loss"], min(steps for _, steps, _ in latest)


def _start(entrant: Entrant, site: Site, all_regions: Sequence[Region]) -> None:
    children = site.processes
    flags = ("--folder", children.folder, "--first", all_regions[0].address, *entrant.flags)
    if entrant.role == "farflung":
        site.synchronizer()
    elif entrant.role == "gradientmail":
        children.start("syncer", *LEARNER, entrant.role, "--number", LEARNERS, *flags)
    elif entrant.role == "torchft":
        children.start("lighthouse", *LEARNER, "lighthouse", "--number", LEARNERS, *flags)
        site.wait((children.folder / "lighthouse").exists, "the lighthouse")
    for number, region in enumerate(all_regions):
        own = ("--number", number, "--address", region.address)
        children.start(f"l{number}", *region.inside, *LEARNER, entrant.role, *own, *flags, GLOO_SOCKET_IFNAME="uplink")


def race(entrant: Entrant, site: Site, all_regions: Sequence[Region], options: argparse.Namespace) -> list[object]:
    """It looks seldom while the learners run, and finds the moment afterwards, by halving."""
    _start(entrant, site, all_regions)
    track = Track(site.processes.folder)
    site.wait(track.began_at, "the first steps")
    began, low, high = track.began_at(), 0.0, 0.0
    while (loss := track.at(began + high)[0]) > options.loss and high < options.limit_s:
        low, high = high, min(options.limit_s, high + 10)
        site.wait(lambda: time.time() > began + high, "training")  # noqa: B023
    site.processes.close()
    if loss > options.loss:
        return [entrant.title, f"over {high:.0f} s: the loss is {loss:.3f}", track.at(began + high)[1]]
    while high - low > 0.5:
        middle = (low + high) / 2
        low, high = (middle, high) if track.at(began + middle)[0] > options.loss else (low, middle)
    return [entrant.title, f"{high:.0f} s", track.at(began + high)[1]]


def rows(options: argparse.Namespace) -> Iterator[list[object]]:
    with (
        regions(LINKS, closed=False) as all_regions,
        MinioServer(host=HOME) as minio,
        RedisServer("--protected-mode", "no", host=HOME) as redis,
    ):
        os.environ.update(minio.env)
        for entrant in (entrant for entrant in ENTRANTS if options.only in entrant.title):
            url = minio.new_store_url()
            ledger = Ledger.create(open_store(url), parse_settings({"start_learners": LEARNERS}))
            with processes({"FARFLUNG_STORE": url, "FARFLUNG_REDIS": redis.url}) as children:
                yield (row := race(entrant, Site(minio, redis, ledger, children), all_regions, options))
            print(*row, sep="  ", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the systems whose title holds this")
    parser.add_argument("--loss", type=float, default=1.9)
    parser.add_argument("--limit-s", type=float, default=120)
    parser.add_argument("--at-home", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.at_home:
        return subprocess.call(
            ["unshare", "--net", sys.executable, "-m", "benchmarks.race", "--at-home", *sys.argv[1:]]
        )
    torch.set_num_threads(1)
    print_table(f"Time to a held-out loss of {options.loss}", ("system", "time", "steps"), list(rows(options)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
