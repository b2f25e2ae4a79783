"""Jobs on a Slurm cluster, submitted from a machine that shares its home folder with the nodes."""

import math
import os
import re
import shlex
import time
from collections.abc import Collection

from farflung_services.launch.backends.interface import Activity, Backend, call, prologue
from farflung_services.launch.fleet_file import Services
from farflung_services.launch.jobs import Job
from farflung_services.launch.shell import exports
from farflung_services.launch.spec import LEAVE_S
from farflung_services.launch.store_access import ADDRESS

_RUNNING: dict[str, Activity] = {"RUNNING": "running", "COMPLETING": "ending"}
_SUPERVISE = """\
# Slurm sends USR1 ahead of the time limit, and TERM when it preempts or cancels the job.
requeue=
trap 'requeue=1; {stop}' USR1
# With PreemptMode=CANCEL, nothing else would bring a preempted job back.
preempted() {{ scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; }}
trap '{terminated}; if preempted; then scontrol requeue "$SLURM_JOB_ID" 2>/dev/null || :; fi' TERM
{agent} &
agent=$! status=0
while kill -0 "$agent" 2>/dev/null; do wait "$agent" && status=0 || status=$?; done
if [ -n "$requeue" ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""
_PATHS = "# Its paths are those of the machine that launched it, so the nodes must share that one's files.\n"
LONGEST_KEPT_S = 30.0
_SEVERAL_NODES = """\
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export FARFLUNG_FIRST_NODE=$(sinfo --all --noheader --Node --nodes="${hosts[0]}" --format=%o | head -n 1)
"""


class Slurm(Backend):
    programs = ("sbatch", "squeue", "scancel", "scontrol")
    hint = "; launch on the cluster's login node, whose files its nodes share"
    _changed_at = _asked_at = -math.inf
    _listed = ""
    _cancelled = frozenset[str]()

    def scheduler(self) -> str:
        names = re.findall(r"^ClusterName *= *(.*)", call(["scontrol", "show", "config"]), re.MULTILINE)
        return f"the cluster {''.join(names)}"

    def _options(self, job: Job) -> list[str]:
        """On the command line, where any text stays one word. In the script, Slurm would parse it again."""
        site = job.site
        options: dict[str, object] = {"partition": site.place} if site.place else {}
        options |= {"cpus-per-task": job.spec.ranks} | ({"gres": f"gpu:{job.gpus}"} if job.gpu_count else {})
        options |= {"nodelist": site.host} if isinstance(site, Services) and site.host else {}
        if job.size:
            has_memory = any(key.startswith("mem") for key in site.options)
            options |= {"cpus-per-task": job.size.cores, "mem": False if has_memory else f"{job.size.memory_gb}G"}
        options["export"] = "ALL"  # a site may have set SBATCH_EXPORT
        options |= {key.replace("_", "-"): value for key, value in site.options.items()}
        if job.spec.role == "check":  # it needs the site's account and network, and none of its size
            large = ("gres", "gpus", "cpus", "mem", "exclusive", "time")
            options = {key: value for key, value in options.items() if not key.startswith(large)} | {"time": 15}
            options |= {"gres": f"gpu:{job.gpus}"} if job.gpu_count else {}
        else:
            options |= {"requeue": True, "signal": f"B:USR1@{LEAVE_S + 15:.0f}"}
        options |= {
            "job-name": self.home.prefix + job.name,
            "nodes": job.spec.nodes,
            "ntasks-per-node": 1,
            "output": str(self.home.log(job.name)).replace("%", "%%"),
            "open-mode": "append",
        }
        given = {key: value for key, value in options.items() if value is not False}
        return [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]

    def _script(self, job: Job) -> str:
        script, python = prologue(job)
        agent, stop, terminated = job.agent(python), 'kill -TERM "$agent"', 'kill -TERM "$agent"'
        if job.spec.nodes > 1:
            # srun answers TERM by killing its tasks at once, so it is kept from the signal.
            script += _SEVERAL_NODES
            srun = 'srun --export=ALL --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK"'
            agent = f"(trap '' TERM; exec {srun} {agent})"
            stop, terminated = 'scancel --signal=TERM "$SLURM_JOB_ID"', ":"
        secrets = shlex.quote(str(self.home.folder / f"{job.name}.secrets"))
        supervise = _SUPERVISE.format(stop=stop, terminated=terminated, agent=agent)
        address = exports({name: value for name, value in job.inherited.items() if name in ADDRESS})
        return f"#!/bin/bash\n{_PATHS}. {secrets} || exit\n{address}{script}{supervise}"

    def describe(self, job: Job) -> str:
        return f"{shlex.join(['sbatch', *self._options(job)])} <<'SCRIPT'\n{self._script(job)}SCRIPT\n"

    def submit(self, job: Job) -> None:
        """Slurm stores a job's script and environment, and may copy them to its database. So secrets go by file."""
        self.home.write(f"{job.name}.secrets", exports(job.all_secrets))
        environment = {name: value for name, value in job.inherited.items() if name != "CUDA_VISIBLE_DEVICES"}
        call(["sbatch", "--parsable", *self._options(job)], self._script(job), environment)
        self._changed_at = time.monotonic()

    def _queue(self) -> list[tuple[str, str, Activity]]:
        """Slurm asks not to be polled, so an answer is kept the longer, the longer nothing has been submitted."""
        now = time.monotonic()
        self._changed_at = now if self._asked_at == -math.inf else self._changed_at
        if now - self._asked_at >= min(LONGEST_KEPT_S, (self._asked_at - self._changed_at) / 2):
            # The user's SQUEUE_ variables could hide jobs.
            environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
            self._listed = call(["squeue", "--me", "--all", "--noheader", "--format=%A %T %j"], env=environment)
            self._asked_at = now
        rows = (line.split(" ", 2) for line in self._listed.splitlines() if f" {self.home.prefix}" in line)
        return [(key, name.removeprefix(self.home.prefix), _RUNNING.get(state, "pending")) for key, state, name in rows]

    def jobs(self) -> dict[str, Activity]:
        return {name: activity for _, name, activity in self._queue()}

    def cancel(self, names: Collection[str]) -> None:
        keys = {key for key, name, _ in self._queue() if name in names} - self._cancelled
        if keys:
            call(["scancel", "--quiet", *sorted(keys)])
            self._cancelled, self._changed_at = self._cancelled | keys, time.monotonic()
