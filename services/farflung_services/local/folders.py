"""Where Farflung keeps what it remembers on this machine."""

import os
from pathlib import Path


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "farflung"
