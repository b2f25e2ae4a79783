"""Each peer's own code for encoding a change and for closing a round."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

Changes = Sequence[dict[str, Tensor]]


def gradientmail(model: nn.Module, changes: Changes) -> tuple[Callable[[], object], Callable[[], object]]:
    """4 bits both ways with RDA and Nesterov, as Farflung does. It is spared zstd, which is optional there."""
    import gradientmail as gm
    from gradientmail.adapters.torch import TorchBackend
    from gradientmail.algorithms import Contribution, FragmentState, encoded

    backend = TorchBackend()
    adapter = backend.adapter(model)
    algorithm, schema = gm.DiLoCo(sync_every=20, fragments=4, delta_dtype="F4", commit_dtype="F4"), adapter.schema()

    def values(change: dict[str, Tensor]) -> dict[str, object]:
        return {
            name: backend.load(gm.TensorBytes("F32", tuple(t.shape), t.numpy().tobytes())) for name, t in change.items()
        }

    def encode(loaded: dict[str, object], names: Sequence[str]) -> dict[str, object]:
        return {key: data for name in names for key, data in encoded(name, loaded[name], "F32", "F4").items()}

    plan, first = algorithm.plan(schema), values(changes[0])
    rounds = [[] for _ in plan]
    for number, change in enumerate(changes):
        loaded = values(change)
        for contributions, names in zip(rounds, plan, strict=True):
            contributions.append(Contribution(f"l{number}", 20, 20, 20480, 0.1, False, encode(loaded, names)))
    states = [FragmentState(0, adapter.snapshot(names), {}) for names in plan]

    def close() -> None:
        for index, names in enumerate(plan):
            states[index] = algorithm.aggregator(schema, names, backend).close_round(states[index], rounds[index]).state

    return lambda: encode(first, list(first)), close


def flower(changes: Changes) -> Callable[[], object]:
    """FedAvg's aggregation: a plain weighted mean of fp32 arrays, with no check, outer step or encoding."""
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    records = [RecordDict({"arrays": ArrayRecord(change), "metrics": MetricRecord({"n": 1})}) for change in changes]
    return lambda: aggregate_arrayrecords(records, "n")
