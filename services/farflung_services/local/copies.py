"""Several copies of one command, as the learners of a run on this machine."""

import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from farflung.integrations import auto
from farflung.transport.machine import usable_cores
from farflung_services.local import bus
from farflung_services.local.command import Command, passing_signals_on
from farflung_services.local.stack import Stack

LOOK_S = 0.1


def _gpus(env: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in env:
        return [one.strip() for one in env["CUDA_VISIBLE_DEVICES"].split(",") if one.strip()]
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout if shutil.which("nvidia-smi") else b""
    return [str(number) for number in range(listed.count(b"(UUID: GPU-"))]


def own_variables(env: Mapping[str, str], number: int, count: int) -> dict[str, str]:
    """The copy of this number, from 1, gets its name, a port for its ranks, and its share of the GPUs and the cores."""
    port, gpus = str(bus.free_port()), _gpus(env)
    own = {"FARFLUNG_LEARNER": f"learner-{number}", "MASTER_PORT": port, "PET_MASTER_PORT": port}
    own["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // count))
    if gpus:
        each = max(1, len(gpus) // count)
        first = (number - 1) * each % len(gpus)
        own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + each])
    if number > 1:
        own[auto.OUTPUT_SUFFIX] = f"-learner-{number}"
    return own


def run_copies(
    stack: Stack, words: Sequence[str], env: Mapping[str, str], count: int, reports: Path, say: Callable[[str], None]
) -> int:
    """Returns the first failure's status, or 0.

    Each starts once the one before is joining, so that they do not race for a data set's cache or a launcher's port.
    """
    commands: list[Command] = []
    failure, ended, given_up = 0, set[int](), False
    with passing_signals_on(commands) as signals:
        while len(ended) < len(commands) or (len(commands) < count and not signals and not given_up):
            if len(commands) < count and not signals and not given_up and all(one.is_joining for one in commands):
                own = own_variables(env, len(commands) + 1, count)
                commands.append(Command(words, {**env, **own}, reports / own["FARFLUNG_LEARNER"], not commands))
            for number, command in enumerate(commands, 1):
                if number in ended or (status := command.process.poll()) is None:
                    continue
                ended.add(number)
                command.finish(was_told=bool(signals) or given_up)
                if (status or not command.has_joined) and not given_up:
                    say(f"learner-{number}: " + (f"it has ended with status {status}" if status else auto.NOT_JOINED))
                    failure = failure or status or 1
                if not command.has_joined and not given_up:  # the others would wait for it to start
                    given_up = True
                    for other in commands:
                        other.process.terminate()
            for child in stack.children:
                if news := child.tend():
                    say(news)
            time.sleep(LOOK_S)
    return failure or (-signals[0] if len(commands) < count and signals else 0)
