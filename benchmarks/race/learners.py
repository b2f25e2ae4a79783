"""One process of the race: `python -m benchmarks.race.learners SYSTEM`. Every system trains the same way."""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from benchmarks.wan.network import HOME
from farflung_services.recipes.catalog import load_recipe
from farflung_services.recipes.training import MAX_GRADIENT_NORM

LEARNERS = 3
STEP_S = 0.06
WARM_UP_STEPS = 100
NOTE_EVERY_S = 0.5
LIGHTHOUSE = f"{HOME}:29510"


class Training:
    """Computing takes STEP_S, of which a sleep fills what the CPU does not need. Waiting comes on top."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.recipe, self._folder = load_recipe("gpt"), options.folder / str(options.number)
        self.model = self.forward = self.recipe.build_model()
        self.optimizer = self.recipe.build_optimizer(self.model)
        self._batches, self._steps, self._note_at = self.recipe.batches(options.number), 0, 0.0
        self._folder.mkdir()

    def step(self, after: Callable[[], object] = lambda: None) -> int:
        if time.time() >= self._note_at:
            self._note_at = time.time() + NOTE_EVERY_S
            weights = parameters_to_vector(self.model.parameters()).detach()
            save_file({"weights": weights}, self._folder / "partial")
            (self._folder / "partial").replace(self._folder / f"{time.time():.3f}-{self._steps}.weights")
        self._steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * min(1.0, self._steps / WARM_UP_STEPS)
        began = time.monotonic()
        loss = self.recipe.loss(self.forward, next(self._batches))
        # The backward pass takes twice the forward one, and is left out of the sleep, since DDP waits inside it.
        time.sleep(max(0.0, STEP_S - 3 * (time.monotonic() - began)))
        loss.backward()
        clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        after()
        return self.recipe.tokens_per_step


def farflung(options: argparse.Namespace, training: Training) -> None:
    import farflung

    with farflung.join(training.model, training.optimizer, name=f"l{options.number}") as run:
        while True:
            run.step(tokens=training.step())


def ddp(options: argparse.Namespace, training: Training) -> None:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    dist.init_process_group("gloo", f"tcp://{options.first}:29511", rank=options.number, world_size=LEARNERS)
    training.forward = torch.nn.parallel.DistributedDataParallel(training.model, broadcast_buffers=False)
    training.forward.register_comm_hook(None, fp16_compress_hook)
    while True:
        training.step()


def torchft(options: argparse.Namespace, training: Training) -> None:
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    store = dist.TCPStore(options.address, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(timedelta(seconds=60)),
        *(None, None),
        min_replica_size=LEARNERS,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=options.address,
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=f"l{options.number}",
        hostname=options.address,
        init_sync=False,
    )
    outer = torch.optim.SGD(training.model.parameters(), options.outer_lr, options.outer_momentum, nesterov=True)
    with DiLoCo(
        *(manager, [training.model], training.optimizer, [outer], options.sync_every),
        pin_memory=False,
        use_bucketization=True,
        fragment_sync_delay=options.delay,
        fragment_update_alpha=0.5 * bool(options.delay),
    ):
        while True:
            training.step()


def lighthouse(options: argparse.Namespace, training: Training) -> None:
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(LIGHTHOUSE, min_replicas=LEARNERS, quorum_tick_ms=10)
    (options.folder / "lighthouse").write_text(server.address())
    time.sleep(3600)


def gradientmail(options: argparse.Namespace, training: Training) -> None:
    import gradientmail as gm

    bucket, _, prefix = os.environ["FARFLUNG_STORE"].removeprefix("s3://").partition("/")
    narrow = {"delta_dtype": "F4", "commit_dtype": "F4", "momentum_dtype": "BF16", "residual_dtype": "BF16"}
    outer = {"outer_lr": options.outer_lr, "outer_momentum": options.outer_momentum}
    gm.Session(
        training.model,
        algorithm=gm.DiLoCo(
            sync_every=options.sync_every,
            fragments=1,
            in_flight=1,
            alignment=gm.Carry(),
            quorum_size=LEARNERS,
            **narrow,
            **outer,
        ),
        mailbox=gm.S3Mailbox(bucket, f"{prefix}-peer", request_checksums="when_required"),
        role="syncer" if options.number == LEARNERS else "learner",
        node_id=f"l{options.number}",
        poll_interval=0.1,
        compression="zstd",
    ).run(lambda _: training.step(), itertools.count())


def main() -> None:
    roles = {role.__name__: role for role in (farflung, ddp, torchft, lighthouse, gradientmail)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=roles)
    parser.add_argument("--folder", type=Path, required=True)
    for flag, kind in {"number": int, "address": str, "first": str, "sync-every": int, "delay": int}.items():
        parser.add_argument(f"--{flag}", type=kind)
    for flag in ("outer-lr", "outer-momentum"):
        parser.add_argument(f"--{flag}", type=float)
    options = parser.parse_args()
    torch.set_num_threads(1)
    roles[options.role](options, Training(options))


if __name__ == "__main__":
    main()
