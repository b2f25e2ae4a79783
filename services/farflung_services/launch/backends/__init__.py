"""The engines that run a fleet's jobs, by the names that a fleet file gives them."""

from farflung_services.launch.backends.interface import Backend
from farflung_services.launch.backends.local import Local
from farflung_services.launch.backends.skypilot import SkyPilot
from farflung_services.launch.backends.slurm import Slurm

BACKENDS: dict[str, type[Backend]] = {"local": Local, "slurm": Slurm, "skypilot": SkyPilot}
