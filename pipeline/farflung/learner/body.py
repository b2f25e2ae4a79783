"""The model, optimizers and `state` of a learner, across all its ranks, as its leader works them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from farflung.core.errors import FarflungError, ModelMismatchError, UsageError
from farflung.core.layout import Layout, check_same_model
from farflung.core.records import OptimizerSave
from farflung.core.wire import digest, pack, unpack
from farflung.learner.crew import Crew, describe, revive
from farflung.learner.devices import Ferry, Wait
from farflung.learner.optimizers import Optimizers
from farflung.learner.slabs import Slab
from farflung.learner.tensors import ModelTensors, Place
from farflung.learner.trees import pack_tree, unpack_tree
from farflung.numerics.values import Shape, Values

F = TypeVar("F", bound=Callable[..., Any])
Span = tuple[int, int, int]
"""A tensor's number, and a stretch of it."""

MAX_STATE_BYTES = 48 << 20


def together(method: F) -> F:
    """Called on the leader, it runs on every rank. Positional arguments travel, and keyword ones stay."""

    @functools.wraps(method)
    def order(self: "Body", *args: Any, **kwargs: Any) -> Any:
        if self.crew.leads:
            self.crew.share([method.__name__, args])
        with torch.no_grad():
            return method(self, *args, **kwargs)

    return cast(F, order)


class Body:
    def __init__(self, crew: Crew, model: nn.Module, optimizers: Any, state: Mapping[str, Any] | None) -> None:
        self.crew = crew
        self.model = crew.agree(lambda: ModelTensors(model))
        self.optimizers = crew.agree(lambda: Optimizers(optimizers, self.model))
        self._state = crew.agree(lambda: _checked(state))
        self._incoming: list[Tensor] = []
        ours = digest(b"".join(map(pack, self.model.specs)) + self.optimizers.signature.encode())
        if not crew.share(len(set(crew.collect(ours))) == 1):
            raise ModelMismatchError(
                "the ranks hold different models or optimizers; a learner's ranks must be data-parallel. "
                "If they are separate learners, pass each its own group="
            )

    def lead(self, work: Callable[[], Any]) -> Any:
        """The leader does `work`, and the others follow its orders. All get its result, or its error."""
        if self.crew.leads:
            try:
                return self.crew.share(["", [None, work()]])[1][1] if self.crew.size > 1 else work()
            except Exception as error:
                self.crew.share(["", [describe(error), None]])
                raise
        while True:
            name, args = self.crew.share()
            if not name:
                if args[0]:
                    raise revive(*args[0])
                return args[1]
            try:
                getattr(self, name)(*args)
            except FarflungError:
                continue  # it was agreed, so the leader has it too, and decides what follows

    def _slab(self, tensor: int) -> Slab:
        return self._places[tensor].slab()

    @together
    def follow(self, packed: bytes) -> None:
        """Take the run's layout, whose tensors may be in another order than ours."""
        self.layout = layout = unpack(packed, Layout)
        check_same_model(layout.tensors, self.model.specs)
        self._places: list[Place] = [self.model.places[spec.name] for spec in layout.tensors]
        self.shapes = [Shape(layout, index) for index in range(len(layout.fragments))]
        self._spans = [fragment.spans() for fragment in layout.fragments]
        slabs = [self._slab(index) for index, spec in enumerate(layout.tensors) if spec.role == "trainable"]
        self._sharded = any(slab.sharded for slab in slabs)
        direct = self._sharded or not self.crew.leads
        device = torch.device("cpu") if direct else slabs[0].local.device
        self.ferry = Ferry(device, max(shape.numel for shape in self.shapes))

    def dtypes(self, index: int) -> tuple[list[torch.dtype], list[torch.dtype]]:
        """In which precision this learner holds each piece of a fragment, and each of its buffers."""
        fragment = self.layout.fragments[index]
        pieces, buffers = ([self._slab(p.tensor).local.dtype for p in ps] for ps in (fragment.pieces, fragment.buffers))
        return pieces, buffers

    @together
    def capture(self, index: int, *, out: Values | None = None) -> Wait:
        """Copy a fragment into `out`, where it is once the returned call has returned. Gaps are left as they are."""
        self.model.reshard()
        spans, buffers = self._spans[index], self.layout.fragments[index].buffers
        stretches = [(self._slab(p.tensor), p.start, p.stop) for p in (*(piece for piece, _ in spans), *buffers)]
        if out is None:
            self.crew.gather(stretches)
        else:
            with self.ferry.outbound(out.parameters) as flat:
                self.crew.gather(stretches, [*(flat[span] for _, span in spans), *out.buffers])
        return self.ferry.wait

    @together
    def adopt(self, index: int, keep: float, *, values: Values | None = None) -> Wait:
        """Copy a fragment in. `values` may change once the returned call has returned."""
        self.model.reshard()
        values = values or self.shapes[index].empty()
        for tensor in values.tensors():
            self.crew.broadcast(tensor)
        flat = self.ferry.inbound(values.parameters)
        for piece, span in self._spans[index]:
            slab = self._slab(piece.tensor)
            low, high = slab.overlap(piece.start, piece.stop)
            masters = list(self.optimizers.masters(self.layout.tensors[piece.tensor].name)) if low < high else []
            before = slab.read(low, high).to(torch.float32, copy=True) if masters else None
            slab.write(piece.start, flat[span], keep)
            for master in masters:
                # Moving it by the same amount keeps what it has gathered below the parameter's precision.
                with Slab(master).editing(low, high) as target:
                    now = slab.read(low, high).to(target)
                    target.copy_(now + (target - cast(Tensor, before).to(target)).nan_to_num_(0.0, 0.0, 0.0))
        for piece, buffer in zip(self.layout.fragments[index].buffers, values.buffers, strict=True):
            self._slab(piece.tensor).write(piece.start, buffer)
        return self.ferry.wait

    def _read(self, slab_of: Callable[[int], Slab], spans: Sequence[Span]) -> list[Tensor]:
        stretches = [(slab_of(tensor), start, stop) for tensor, start, stop in spans]
        wanted = stretches if self.crew.leads else []
        outs = [torch.empty(stop - start, dtype=slab.local.dtype, device="cpu") for slab, start, stop in wanted]
        self.crew.gather(stretches, outs)
        return outs

    @together
    def read_model(self, spans: Sequence[Span]) -> list[Tensor]:
        return self._read(self._slab, spans)

    @together
    def read_optimizer(self, spans: Sequence[Span]) -> list[Tensor]:
        def check() -> None:
            for slot, _, stop in spans:
                if not self.optimizers.slab(slot).sharded and self.optimizers.slab(slot).local.numel() < stop:
                    raise KeyError(slot)

        self._agree("the optimizer's state changed shape while it was saved", check)
        return self._read(self.optimizers.slab, spans)

    @together
    def describe_optimizer(self) -> OptimizerSave:
        return cast(OptimizerSave, self._agree("the optimizer's state cannot be saved", self.optimizers.describe))

    @together
    def expect_optimizer(self, packed: bytes) -> None:
        """Make room for a save. The optimizer is untouched until `install_optimizer`."""
        self._incoming = []
        self._incoming = self._agree("it does not fit", lambda: self.optimizers.blank(unpack(packed, OptimizerSave)))

    @together
    def write_optimizer(self, spans: Sequence[Span], *, flats: Sequence[Tensor] = ()) -> None:
        for number, (slot, start, stop) in enumerate(spans):
            slab = Slab(self._incoming[slot])
            flat = torch.empty(stop - start, dtype=slab.local.dtype, device="cpu")
            slab.write(start, self.crew.broadcast(flat.copy_(flats[number]) if self.crew.leads else flat))

    @together
    def install_optimizer(self, packed: bytes | None) -> None:
        """None gives up on the save."""
        tensors, self._incoming = self._incoming, []
        if packed:
            self._agree("it does not fit", lambda: self.optimizers.install(unpack(packed, OptimizerSave), tensors))

    @together
    def reset_optimizer(self) -> None:
        self.optimizers.reset()

    @together
    def pack_states(self) -> list[bytes]:
        return self.crew.collect(self.crew.agree(self._pack_state))

    def _pack_state(self) -> bytes:
        packed = {}
        for name, thing in self._state.items():
            try:
                packed[name] = pack_tree(thing.state_dict())
            except Exception as error:
                raise UsageError(
                    f"state[{name!r}] cannot be saved: {error}; let its state_dict() return numbers, text, "
                    "tensors and containers of them"
                ) from error
        if sum(map(len, packed.values())) * self.crew.size > MAX_STATE_BYTES:
            raise UsageError(
                f"state= holds over {MAX_STATE_BYTES >> 20} MiB; it is for small things such as a scheduler and a "
                "data position, as the model and the optimizer are saved anyway"
            )
        return pack_tree([packed, self.optimizers.hyperparameters()])

    @together
    def restore_states(self, states: Sequence[bytes]) -> None:
        def restore() -> None:
            packed, hyperparameters = unpack_tree(states[self.crew.rank % len(states)])
            self.optimizers.restore_hyperparameters(hyperparameters)
            for name in self._state.keys() & packed.keys():
                self._state[name].load_state_dict(unpack_tree(packed[name]))

        self._agree("the saved state= does not fit this script; join under a new name, or with restore=False", restore)

    def _agree(self, meaning: str, attempt: Callable[[], Any]) -> Any:
        def translated() -> Any:
            try:
                return attempt()
            except Exception as error:
                raise ModelMismatchError(f"{meaning} ({describe(error)[1]})") from error

        return self.crew.agree(translated)


def _checked(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise UsageError('state= takes a dict, such as {"scheduler": scheduler}')
    for name, thing in (state or {}).items():
        if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
            raise UsageError(
                f"state[{name!r}] needs state_dict() and load_state_dict(); a {type(thing).__name__} has not"
            )
    return dict(state or {})
