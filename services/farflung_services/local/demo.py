"""A whole run on this machine: real processes, a real store and bus, and a small GPT."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.control import AdminAction, Checkpoint
from farflung.schema.errors import ConflictError, FarflungError, UnavailableError, UsageError
from farflung.schema.settings import Settings, parse_settings
from farflung.schema.wire import Frozen
from farflung.transport.redaction import redact
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store
from farflung_services.local import bus
from farflung_services.local.chaos import Chaos
from farflung_services.local.stack import Stack, local_stack, require_bus
from farflung_services.local.supervisor import FARFLUNG, START_RETRIES
from farflung_services.status.models import LearnerStatus, Status
from farflung_services.status.view import build_status

if TYPE_CHECKING:
    from torch import nn

    from farflung_services.recipes.catalog import Recipe

TOKENS = 2_000_000
FRAGMENTS = 4
INITIAL = "initial"
"""The checkpoint that holds the untrained model."""
_LOOK_S = 0.25
_EXIT_S = 90.0
_PLACES = ("oslo", "lagos", "lima", "perth", "osaka", "denver", "mumbai", "nairobi")


@dataclass(frozen=True)
class Plan:
    learners: int
    data: Path | None
    chaos: bool
    settings: Mapping[str, Any]
    store: str | None
    redis: str | None
    admin_port: int


class Display(Protocol):
    def tell(self, news: str, alarming: bool = False) -> None: ...

    def show(self, status: Status) -> None: ...


class Result(Frozen):
    initial_loss: float
    final_loss: float
    tokens: int
    rounds: int
    goodput: float | None
    bytes_up: int
    bytes_down: int
    store: str
    parameters: int
    seconds: float
    export: str
    sample: str
    killed: tuple[str, ...]


def run_demo(plan: Plan, display: Display) -> Result:
    started = time.monotonic()
    settings = _settings(plan)
    if plan.redis:
        require_bus(plan.redis)
    if plan.store:
        open_store(plan.store, QUICK).exists(keys.MANIFEST)  # a wrong store is reported before torch loads
    recipe = _load_recipe(plan.data)
    ledger = _new_run(plan.store, settings) if plan.store else None
    folder = _fresh_folder()
    ledger = ledger or _new_run(str(folder), settings)
    with local_stack(ledger, plan.redis, folder / "logs", plan.admin_port) as stack:
        where = redact(stack.redis) if plan.redis and stack.observer.channel else f"embedded {bus.kind()}"
        display.tell(f"Store: {ledger.store.url}\nBus: {where}\nLogs: {stack.logs}\nDashboard: {stack.dashboard}")
        chaos = _start(plan, stack, display)
        status, processes = _follow(stack, chaos, display)
    from farflung.ledger.export import export

    file = folder / "model.safetensors"
    export(ledger, file)
    before, after = (_published(recipe, ledger, checkpoint) for checkpoint in (INITIAL, None))
    return Result(
        initial_loss=recipe.evaluate(before)["loss"],
        final_loss=recipe.evaluate(after)["loss"],
        tokens=status.tokens,
        rounds=status.rounds,
        goodput=status.goodput,
        bytes_up=sum(one.bytes_up or 0 for one in processes),
        bytes_down=sum(one.bytes_down or 0 for one in processes),
        store=ledger.store.url,
        parameters=ledger.require_genesis().layout.parameters,
        sample=recipe.sample(after),
        seconds=time.monotonic() - started,
        export=str(file),
        killed=tuple(chaos.killed) if chaos else (),
    )


def _settings(plan: Plan) -> Settings:
    defaults = {"fragments": FRAGMENTS, "start_learners": plan.learners, "total_tokens": TOKENS}
    if plan.chaos:  # so that a killed learner is soon missed, and has a recent save to come back to
        defaults |= {"learner_timeout_s": 3, "save_every": 4}
    settings = parse_settings(defaults | dict(plan.settings))
    for key in ("quorum", "start_learners"):
        needed = getattr(settings, key)
        if needed > plan.learners:
            raise UsageError(f"{key} = {needed} can never be met by {plan.learners} learners; raise --learners")
    if plan.chaos and (settings.total_tokens is None or settings.single_synchronizer):
        raise UsageError("--chaos needs total_tokens to pace its faults, and a store that allows two synchronizers")
    return settings


def _load_recipe(data: Path | None) -> "Recipe":
    import torch

    from farflung_services.recipes.catalog import load_recipe

    torch.set_num_threads(1)
    return load_recipe("gpt", data)


def _published(recipe: "Recipe", ledger: Ledger, checkpoint: str | None) -> "nn.Module":
    import farflung

    model = recipe.build_model()
    farflung.load(model, store=ledger.store.url, checkpoint=checkpoint)
    return model


def _fresh_folder() -> Path:
    for number in itertools.count(1):
        folder = Path("farflung-demo" if number == 1 else f"farflung-demo-{number}").absolute()
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise FarflungError(f"cannot create {folder}: {error.strerror}; run this in a writable directory") from None
        break
    return folder


def _new_run(store: str, settings: Settings) -> Ledger:
    ledger = Ledger.create(open_store(store), settings)
    if ledger.genesis() or ledger.control().end:
        raise ConflictError(f"{ledger.store.url} already holds a run; give the demo an empty store")
    return ledger


def _start(plan: Plan, stack: Stack, display: Display) -> Chaos | None:
    names = [f"sync-{number}" for number in range(1, 3 if plan.chaos else 2)]
    synchronizers = [stack.spawn(name, *FARFLUNG, "sync", "--name", name, threads=1) for name in names]
    options = ["--device=cpu", *([f"--data={plan.data}"] if plan.data else [])]
    learners = []
    for index in range(plan.learners):
        lap, place = divmod(index, len(_PLACES))
        name = _PLACES[place] + (f"-{lap + 1}" if lap else "")
        learners.append(stack.spawn(name, *FARFLUNG, "train", "--name", name, "--region=local", *options, threads=1))
    stack.spawn("evaluator", *FARFLUNG, "evaluate", *options, threads=1)
    display.tell(f"Started {', '.join(child.name for child in stack.children)}; each is a process of its own")
    if plan.chaos and not stack.bus:
        display.tell("The Redis that you gave is not the demo's to kill, so the chaos spares it")
    return Chaos(learners, synchronizers, stack.bus) if plan.chaos else None


def _follow(stack: Stack, chaos: Chaos | None, display: Display) -> tuple[Status, list[LearnerStatus]]:
    """Until the run is over. Also returns the last word of each learner process, since a restart resets its counts."""
    processes: dict[tuple[str, int], LearnerStatus] = {}
    pinned, deadline, outage = False, None, ""
    while True:
        working = any(child.status is None for child in stack.children if child is not stack.bus)
        try:
            status = build_status(stack.observer.observe())
        except UnavailableError as error:
            if str(error) != outage:
                outage = str(error)
                display.tell(outage, alarming=True)
            _supervise(stack, chaos, display)
            time.sleep(_LOOK_S)
            continue
        if status.fragments and not pinned:
            pinned = _pin_initial(stack.observer.ledger, len(status.fragments))
        processes |= {(one.name, one.incarnation): one for one in status.learners if one.incarnation}
        display.show(status)
        if status.state == "finished":
            deadline = deadline or time.monotonic() + _EXIT_S
            if not working or time.monotonic() > deadline:
                return status, list(processes.values())
        else:
            _supervise(stack, chaos, display)
            fault = chaos.advance(status.progress or 0.0) if chaos else ""
            if fault:
                display.tell(fault, alarming=True)
        time.sleep(_LOOK_S)


def _supervise(stack: Stack, chaos: Chaos | None, display: Display) -> None:
    """Amid the faults a process may fail by itself, as when it starts while the bus is down."""
    for child in stack.children:
        if not child.status:
            continue
        if not (chaos and chaos.killed) or child.crashes > START_RETRIES:
            raise child.failure()
        if news := child.tend():
            display.tell(news)


def _pin_initial(ledger: Ledger, fragments: int) -> bool:
    """Version 0 by name, since `checkpoint` would pin whatever is newest by now."""
    start = Checkpoint(name=INITIAL, versions=(0,) * fragments, snapshots=(0,) * fragments, tokens=0)
    control = ledger.record_action(AdminAction(action="checkpoint", name=INITIAL, checkpoint=start), "demo")
    return INITIAL in control.checkpoints
