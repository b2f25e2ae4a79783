"""A run under test: its synchronizers and learners as threads or as real processes."""

import os
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import torch
from torch import nn

import farflung
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import read_weights
from farflung.schema.settings import parse_settings
from farflung.transport.urls import open_store
from farflung_services.admin.actions import Operator
from farflung_services.status.history import history
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status
from farflung_services.synchronizer.service import Synchronizer
from support.forking import start_python
from support.waiting import wait_gently, wait_until

TESTS = Path(__file__).resolve().parents[1]
PYTHONPATH = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
EXACT = {"upload_codec": "fp32", "download_codec": "fp32"}
AVERAGING = EXACT | {"merge": "mean", "outer_lr": 1, "outer_momentum": 0}
"""Settings under which a new version is the weighted mean of the learners' weights."""


def in_background(work, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def batch(seed, step, rows=16):
    inputs = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed * 100_003 + step))
    return inputs, inputs[:, :4].sin()


def train_step(model, optimizer, seed, step):
    inputs, targets = batch(seed, step)
    dtype = next(model.parameters()).dtype
    loss = nn.functional.mse_loss(model(inputs.to(dtype)).float(), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def assert_same(ours, theirs, **tolerance):
    assert ours.keys() == theirs.keys()
    expected = {name: theirs[name].to(tensor.dtype) for name, tensor in ours.items()}
    torch.testing.assert_close(dict(ours), expected, **({"rtol": 0, "atol": 0} | tolerance))


class Learner:
    """A joined learner that the test steps by hand."""

    def __init__(self, cluster, name, model=None, optimizer=None, **options):
        self.model = small_model() if model is None else model
        self.optimizer = optimizer or torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.run = cluster.join(self.model, self.optimizer, name, **options)

    def step(self):
        loss = train_step(self.model, self.optimizer, self.run.data_seed % 2**32, self.run.steps)
        self.run.step(tokens=16, loss=loss)


def step_until(learners, condition, what):
    def stepped():
        for learner in learners:
            learner.step()
        return condition()

    return wait_until(stepped, what)


class Cluster:
    def __init__(self, store, redis, folder):
        self.store, self.redis, self.folder = str(store), redis, folder
        self._synchronizers, self._runs, self._children = [], [], {}
        self._observer = None

    def init(self, **settings):
        """A test that gives H counts on it from the first round."""
        settings = {"warm_up_rounds": 0} | settings if "sync_every" in settings else settings
        self.ledger = Ledger.create(open_store(self.store), parse_settings(settings))
        self.channel = Channel.open(self.redis, self.ledger)
        self._observer = Observer(Ledger.open(self.store), self.channel)
        self.operator = Operator(self._observer, "test")
        return self

    def start(self, **settings):
        self.init(**settings).sync()
        return self

    def sync(self, linger=True, **options):
        ledger = Ledger.open(self.store)
        synchronizer = Synchronizer(ledger, Channel.open(self.redis, ledger), **options)
        synchronizer.done = in_background(synchronizer.run, linger)
        self._synchronizers.append(synchronizer)
        wait_until(lambda: synchronizer.problem() != "starting" or synchronizer.done.done(), "a synchronizer to start")
        return synchronizer

    def stop_synchronizers(self):
        for synchronizer in self._synchronizers:
            synchronizer.stop()
        for synchronizer in self._synchronizers:
            synchronizer.done.exception(60)

    def join(self, model, optimizer, name, **options):
        run = farflung.join(model, optimizer, **{"store": self.store, "redis": self.redis, "name": name} | options)
        self._runs.append(run)
        return run

    def forget_runs(self, but):
        self._runs = [but]

    def spawn(self, name, *arguments, fresh=False, **environment):
        """A Python process that finds the run through its environment.

        It is forked with torch already imported. A test of how a process starts asks for a `fresh` interpreter.
        """
        variables = {"FARFLUNG_STORE": self.store, "FARFLUNG_REDIS": self.redis, "FARFLUNG_LEARNER": name}
        variables |= {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": _LOOPBACK} | environment
        log = self.folder / f"{name}.log"
        child = start_python([*map(str, arguments)], os.environ | variables, self.folder, log, fresh)
        self._children[child] = name
        return child

    def spawn_sync(self, name, *flags):
        return self.spawn(name, "-m", "farflung_services.cli", "sync", "--name", name, *flags)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def finish(self, *children):
        for child in children:
            assert child.wait(180) == 0, self.log(self._children[child])

    def wait(self, condition, what, timeout_s=120):
        """As `wait_until`, but a child that has crashed fails the test at once, with its log."""

        def check():
            for child, name in self._children.items():
                assert (child.poll() or 0) <= 0, self.log(name)
            return condition()

        return wait_gently(check, what, timeout_s)

    def status(self):
        return build_status(self._observer.observe())

    def _find(self, name):
        return next((learner for learner in self.status().learners if learner.name == name), None)

    def learner(self, name):
        """A learner's row in the status. Its first heartbeat may arrive after `join` has returned."""
        return wait_gently(lambda: self._find(name), f"{name} in the status")

    def state_of(self, name):
        return getattr(self._find(name), "state", None)

    def steps_of(self, name):
        return getattr(self._find(name), "steps", None) or 0

    def commits(self):
        return list(history(self.ledger))

    def version(self):
        """The lowest of the fragments' versions."""
        return min((head.version for head in self.ledger.heads()), default=0)

    def just_merged(self):
        """The learners that are in every fragment's newest version."""
        merged = [{entry.learner for entry in head.merged} for head in self.ledger.heads()]
        return set.intersection(*merged) if merged else set()

    def published(self, checkpoint=None):
        return read_weights(self.ledger, checkpoint)

    def close(self):
        for child in self._children:
            child.kill()
            child.wait()
        for run in reversed(self._runs):
            run.abandon()
        self.stop_synchronizers()
        if self._observer:
            self._observer.close()


_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
