"""How large a job's machine must be, by the fleet's plan."""

import math
from typing import NamedTuple

from farflung.schema.settings import parse_settings
from farflung_services.launch.fleet_file import FleetFile, Group, Services, Site
from farflung_services.preflight.plan import make_plan

HEADROOM = 1.25
PROCESS_GB = 1
SCRIPT_GB, SCRIPT_CORES = 8, 2
"""For each rank of a script, whose needs the plan does not know. It is also given room to load its weights."""


class Size(NamedTuple):
    """Of one node."""

    cores: int
    memory_gb: int
    disk_gb: int


def size_of(fleet: FleetFile, site: Site) -> Size | None:
    job = fleet.plan_job(site if isinstance(site, Group) else None)
    if job is None:
        return None
    settings = parse_settings(fleet.settings)
    plan = make_plan(job, settings, fixed_interval=not settings.auto_sync_every)
    if isinstance(site, Services):
        needed = site.synchronizers * plan.one_synchronizer_memory_bytes / 1e9
        memory_gb = HEADROOM * needed + PROCESS_GB * (site.synchronizers + 2)
        return Size(site.synchronizers * job.sync_cores, math.ceil(memory_gb), math.ceil(needed))
    assert isinstance(site, Group)
    ranks = site.ranks_per_node
    memory_gb = (HEADROOM * plan.node_memory_bytes + 4 * job.parameters / site.nodes) / 1e9 + SCRIPT_GB * ranks
    cores = SCRIPT_CORES * ranks + plan.learner_cores / site.nodes
    return Size(math.ceil(cores), math.ceil(memory_gb), math.ceil(plan.node_disk_bytes / 1e9))
