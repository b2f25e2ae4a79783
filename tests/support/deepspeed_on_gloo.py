"""Keeps DeepSpeed on Gloo. It would otherwise spend minutes compiling its own all-reduce for CPUs.

Import this before `deepspeed.initialize`, or run a script with `python -m support.deepspeed_on_gloo SCRIPT ...`.
"""

import importlib
import runpy
import sys

backend = importlib.import_module("deepspeed.comm.torch")  # the package's attribute of that name is PyTorch
assert backend.build_shm_op, "DeepSpeed has renamed it"
backend.build_shm_op = lambda: None

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
