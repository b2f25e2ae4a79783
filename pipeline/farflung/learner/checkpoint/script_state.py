"""The `state=` of every rank, with its optimizers' hyperparameters and its modules' extra state, as bytes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from farflung.learner.model.extra_state import ExtraState
from farflung.learner.model.replica import Replica
from farflung.learner.ranks.calls import Calls, collective
from farflung.learner.ranks.marshalling import describe
from farflung.learner.ranks.rank_group import RankGroup
from farflung.numerics.state_dicts import pack_tree, unpack_tree
from farflung.schema.errors import ModelMismatchError, UsageError

T = TypeVar("T")

MAX_STATE_BYTES = 48 << 20


def agree_or_mismatch(ranks: RankGroup, meaning: str, attempt: Callable[[], T]) -> T:
    def translated() -> T:
        try:
            return attempt()
        except Exception as error:
            raise ModelMismatchError(f"{meaning} ({describe(error)[1]})") from error

    return ranks.agree(translated)


class ScriptState:
    def __init__(self, replica: Replica, state: Mapping[str, Any] | None) -> None:
        self._replica = replica
        self._state = replica.ranks.agree(lambda: _checked(state))
        self._extra = ExtraState(replica.model)
        self._has_extra = any(replica.ranks.all_gather(bool(self._extra.modules())))
        self.calls.attach(self)

    @property
    def calls(self) -> Calls:
        return self._replica.calls

    @collective
    def pack(self) -> list[bytes]:
        return self._replica.ranks.all_gather(self._replica.ranks.agree(self._pack_own))

    def _pack_own(self) -> bytes:
        packed = {}
        for name, thing in self._state.items():
            try:
                packed[name] = pack_tree(thing.state_dict())
            except Exception as error:
                raise UsageError(
                    f"state[{name!r}] cannot be saved: {error}; let its state_dict() return numbers, text, "
                    "tensors and containers of them"
                ) from error
        if sum(map(len, packed.values())) * self._replica.ranks.size > MAX_STATE_BYTES:
            raise UsageError(
                f"state= holds over {MAX_STATE_BYTES >> 20} MiB; it is for small things such as a scheduler and a "
                "data position, as the model and the optimizer are saved anyway"
            )
        return pack_tree([packed, self._replica.optimizers.hyperparameters()])

    @collective
    def restore(self, states: Sequence[bytes]) -> None:
        ranks = self._replica.ranks

        def restore() -> None:
            packed, hyperparameters = unpack_tree(states[ranks.rank % len(states)])
            self._replica.optimizers.restore_hyperparameters(
                hyperparameters, bool(self._replica.roles.also_sync.patterns)
            )
            for name in self._state.keys() & packed.keys():
                self._state[name].load_state_dict(unpack_tree(packed[name]))

        meaning = "the saved state= does not fit this script; join under a new name, or with restore=False"
        agree_or_mismatch(ranks, meaning, restore)

    def extra_state(self, strict: bool = False) -> dict[str, bytes]:
        """The whole model's. Where ranks differ the lowest counts, as in the checkpoint that a script would write."""
        return self._gather_extra(strict) if self._has_extra else {}

    @collective
    def _gather_extra(self, strict: bool) -> dict[str, bytes]:
        ranks = self._replica.ranks
        by_rank = ranks.all_gather(ranks.agree(lambda: self._extra.pack(strict)))
        return {name: data for theirs in reversed(by_rank) for name, data in theirs.items()}

    @collective
    def restore_extra(self, packed: Sequence[tuple[str, bytes]]) -> None:
        self._replica.ranks.agree(lambda: self._extra.restore(dict(packed)))


def _checked(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise UsageError('state= takes a dict, such as {"scheduler": scheduler}')
    for name, thing in (state or {}).items():
        if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
            raise UsageError(
                f"state[{name!r}] needs state_dict() and load_state_dict(); a {type(thing).__name__} has not"
            )
    return dict(state or {})
