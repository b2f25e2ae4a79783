"""The workload on a peer: `python -m benchmarks.peers.learners ROLE`. Other benchmarks start these."""

import itertools
import json
import os
import time
from datetime import timedelta

import torch

from benchmarks.workload import TOKENS_PER_STEP, Steps, Update, arguments, build_model

H, FRAGMENTS, LEARNERS = 20, 4, 3


def torchft_learner(options, model, steps) -> None:
    """Streaming DiLoCo with the longest overlap that it allows. Its 8-bit all-reduce needs CUDA, so this is fp32."""
    from torch.distributed import TCPStore
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    store = TCPStore(options.address, 0, is_master=True, wait_for_workers=False)
    sharded = torch.distributed.is_initialized()
    manager = Manager(
        ProcessGroupGloo(timedelta(seconds=60)),
        None,
        None,
        min_replica_size=options.learners,
        use_async_quorum=False,
        rank=torch.distributed.get_rank() if sharded else 0,
        world_size=torch.distributed.get_world_size() if sharded else 1,
        store_addr=options.address,
        store_port=int(os.environ["MASTER_PORT"]) if sharded else store.port,
        lighthouse_addr=options.lighthouse,
        replica_id=f"l{options.seed}",
        hostname=options.address,
        init_sync=False,
    )
    size = len(model) // FRAGMENTS
    fragments = [torch.nn.Sequential(*list(model)[start : start + size]) for start in range(0, len(model), size)]
    outer = [torch.optim.SGD(part.parameters(), lr=0.7, momentum=0.9, nesterov=True) for part in fragments]
    inner = torch.optim.SGD(model.parameters())  # no gradients, so its step only runs torchft's hooks
    with DiLoCo(manager, fragments, inner, outer, H, pin_memory=False, fragment_sync_delay=H // FRAGMENTS - 1):
        for _ in range(options.steps):
            steps.take(inner.step)
    steps.write(options.report, rounds=manager.current_step())
    if sharded:
        torch.distributed.barrier()  # the first rank serves the others' manager
    manager.shutdown(wait=False)


def gradientmail_node(options, model, steps) -> None:
    """4 bits both ways with zstd, a dedicated syncer as Farflung has, and ten times its default polling rate.

    Its rounds take far longer than H here, so `Carry` keeps the steps that its default would overwrite.
    """
    import gradientmail as gm
    from gradientmail import events

    records = []

    def note(event) -> None:
        if isinstance(event, events.RoundRecorded):
            merged = {entry.learner: entry.steps for entry in event.record.participants}
            records.append({"time": time.time(), "fragment": event.record.fragment, "merged": merged})

    bucket, _, prefix = os.environ["FARFLUNG_STORE"].removeprefix("s3://").partition("/")
    narrow = {"delta_dtype": "F4", "commit_dtype": "F4", "momentum_dtype": "BF16", "residual_dtype": "BF16"}
    session = gm.Session(
        model,
        algorithm=gm.DiLoCo(sync_every=H, fragments=FRAGMENTS, alignment=gm.Carry(), quorum_size=LEARNERS, **narrow),
        mailbox=gm.S3Mailbox(bucket, f"{prefix}-peer", request_checksums="when_required"),
        role="syncer" if options.role == "gradientmail-syncer" else "learner",
        node_id=f"l{options.seed}",
        poll_interval=0.1,
        compression="zstd",
        callbacks=[note],
    )
    left_at = []

    def step(number: int) -> int:
        held = time.perf_counter() - left_at.pop() if left_at else 0.0  # it calls us, so its time lies between calls
        steps.take(lambda: None)
        steps.held[-1] = held
        if number % 20 == 0:
            steps.write(options.report, records=list(records))
        left_at.append(time.perf_counter())
        return TOKENS_PER_STEP

    session.run(step, itertools.count())


def lighthouse(options) -> None:
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(
        options.lighthouse.removeprefix("http://"), min_replicas=options.learners, quorum_tick_ms=10
    )
    options.report.write_text(json.dumps({"address": server.address()}))
    time.sleep(3600)


def main() -> None:
    parser = arguments()
    parser.add_argument("role", choices=["torchft", "lighthouse", "gradientmail", "gradientmail-syncer"])
    parser.add_argument("--lighthouse")
    parser.add_argument("--address", default="127.0.0.1", help="at which the other learners reach this one")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--learners", type=int, default=LEARNERS)
    options = parser.parse_args()
    if options.role == "lighthouse":
        return lighthouse(options)
    torch.set_num_threads(1)
    model = build_model(options.layers, options.width)
    steps = Steps(options.step_s, Update(model, options.seed))
    return (torchft_learner if options.role == "torchft" else gradientmail_node)(options, model, steps)


if __name__ == "__main__":
    main()
