"""How one state of the data chain leads to the next."""

from farflung.protocol.data.spans import Spans, split, union
from farflung.schema.data import DataState, size


def hand_out(state: DataState, count: int) -> tuple[DataState, Spans]:
    """What has been returned goes first, so that an epoch is complete before the next is far along."""
    taken, returned = split(state.returned, count)
    stop = state.cursor + count - size(taken)
    stop = stop if state.plan.total is None else min(stop, state.plan.total)
    return state.model_copy(update={"cursor": stop, "returned": returned}), union(taken, [(state.cursor, stop)])


def take_back(state: DataState, learner: str, unmerged_too: bool) -> DataState:
    """End a lease without its holder. It may have trained on any of it, so all that comes back counts as repeated."""
    lease = state.leases[learner]
    spans = union(lease.untrained, lease.unmerged if unmerged_too else ())
    return state.model_copy(
        update={
            "leases": {name: other for name, other in state.leases.items() if name != learner},
            "returned": union(state.returned, spans),
            "repeats": state.repeats + size(spans),
        }
    )


def rewind(state: DataState, pinned: DataState | None, generation: int) -> DataState:
    """Go back to where the chain stood at a checkpoint. What had not merged by then is handed out again."""
    pinned = pinned or DataState(plan=state.plan)
    for learner in pinned.leases:
        pinned = take_back(pinned, learner, unmerged_too=True)
    return pinned.model_copy(update={"number": state.number, "plan": state.plan, "generation": generation})


def flaw(state: DataState) -> str | None:
    """Why this cannot be a state of the chain, if it cannot."""
    spans = [*state.returned, *(span for one in state.leases.values() for span in (*one.untrained, *one.unmerged))]
    if not state.plan.length or (state.plan.total is not None and state.cursor > state.plan.total):
        return "it hands out more than the run's data"
    if any(not start < stop <= state.cursor for start, stop in spans):
        return "it names examples that were never handed out"
    return "it gives the same examples to two holders" if size(union(spans)) != size(spans) else None
