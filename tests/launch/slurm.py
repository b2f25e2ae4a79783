"""A Slurm cluster of two nodes on loopback, with its own configuration and its own MUNGE."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.servers import HOST, free_port
from support.tools import output, tool
from support.waiting import wait_gently

NODES = ("one", "two")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MpiDefault=none
NodeName=one NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=2
PartitionName=cheap Nodes=ALL Default=YES PriorityTier=1
PartitionName=harsh Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@contextmanager
def slurm_cluster(monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if os.getuid():
        pytest.skip("Slurm's daemons need root")
    programs = {name: tool(name) for name in ("munged", "slurmctld", "slurmd")}
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="farflung-slurm-")))
        log = exits.enter_context((folder / "log").open("w"))

        def start(name, *arguments):
            process = subprocess.Popen([programs[name], *map(str, arguments)], stdout=log, stderr=log, cwd=folder)
            exits.enter_context(process)
            exits.callback(process.terminate)

        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        values = {"host": socket.gethostname().partition(".")[0], "ports": [free_port() for _ in range(3)]}
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(address=HOST, user=getpass.getuser(), folder=folder, **values)
        )
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files)
        wait_gently((folder / "munge").exists, "MUNGE")
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        try:
            wait_gently(lambda: output("sinfo", "--noheader", "--format=%T %D").split() == ["idle", "2"], "the nodes")
            yield
        finally:
            print((folder / "log").read_text()[-6000:])
            output("scancel", "--me", "--signal=KILL", "--full", "--quiet")
