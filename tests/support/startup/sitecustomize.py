"""Runs first in every Python that a test starts.

Importing torch makes half a million lasting objects. Searching them for garbage, as they come and again at the exit,
takes a third of a short process's time. torch also imports Triton where it can, which few tests have a use for.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)
if not os.path.exists("/dev/nvidiactl") and not os.environ.get("WITH_TRITON"):
    sys.modules["triton"] = None
