"""What an idle `run.step` costs, and how long a round's last notice takes to become a learner's weights.

python -m benchmarks.latency
"""

import time
from statistics import median, quantiles

import torch

import farflung
from benchmarks.harness import Site, print_table, site
from farflung.protocol.learner.fragment import FragmentState

ROUNDS = 200


def _join(run: Site, model: torch.nn.Module) -> farflung.Run:
    return farflung.join(
        model, torch.optim.AdamW(model.parameters()), store=run.ledger.store.url, redis=run.redis.url, name="a"
    )


def idle_step() -> list[float]:
    with site(sync_every=10**9, total_tokens=10**15) as run, _join(run, torch.nn.Linear(64, 64)) as learner:
        run.synchronizer()
        loss, times = torch.tensor(1.0), []
        for _ in range(100_000):
            began = time.perf_counter()
            learner.step(tokens=1024, loss=loss)
            times.append(time.perf_counter() - began)
    return times


def bare_round_trips(run: Site, payload: bytes, number: int) -> float:
    """The least that the protocol needs, through the clients alone: two messages, three reads and two writes."""
    s3, redis, bucket = run.ledger.store._s3, run.redis.client(), run.minio.bucket
    s3.put_object(Bucket=bucket, Key=f"bare/{number}/contribution", Body=payload)
    redis.ping()
    began = time.perf_counter()
    redis.xadd("bare", {"m": b"notice"})
    redis.xrevrange("bare", count=1)
    s3.get_object(Bucket=bucket, Key=f"bare/{number}/contribution")["Body"].read()
    s3.put_object(Bucket=bucket, Key=f"bare/{number}/update", Body=payload)
    s3.put_object(Bucket=bucket, Key=f"bare/{number}/commit", Body=payload[:1000], IfNoneMatch="*")
    redis.xadd("bare", {"m": b"committed"})
    redis.xrevrange("bare", count=1)
    for part in ("commit", "update"):
        s3.get_object(Bucket=bucket, Key=f"bare/{number}/{part}")["Body"].read()
    return time.perf_counter() - began


def notice_to_adoption() -> tuple[list[float], list[float]]:
    noticed, post, ours, bare = [], FragmentState.post, [], []
    FragmentState.post = lambda *arguments: (noticed.append(time.perf_counter()), post(*arguments))[1]
    model = torch.nn.Linear(128, 128)
    with site(sync_every=200, fragments=1) as run, _join(run, model) as learner:
        run.synchronizer()
        (fragment,) = learner._participant._driver.protocol.replica.fragments
        for number in range(ROUNDS):
            version = fragment.adopted.version
            model.weight.data.add_(torch.randn(128, 128), alpha=1e-3)
            while fragment.adopted.version == version:
                time.sleep(0.0005)
                learner.step(tokens=1)
            ours.append(time.perf_counter() - noticed[-1])
            bare.append(bare_round_trips(run, bytes(fragment.adopted.update.size), number))
    return ours, bare


def main() -> None:
    torch.set_num_threads(1)
    ours, bare = notice_to_adoption()
    measures = {"`run.step` with nothing due": idle_step(), "notice to adoption": ours, "the bare round trips": bare}
    rows = [(name, f"{median(s) * 1e6:,.1f}", f"{quantiles(s, n=100)[98] * 1e6:,.1f}") for name, s in measures.items()]
    print_table("Latency, in microseconds", ("measure", "median", "99th percentile"), rows)
    print(f"\nNotice to adoption takes {median(ours) / median(bare):.2f} times the bare round trips.")


if __name__ == "__main__":
    main()
