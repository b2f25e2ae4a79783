"""The entry point of every supervised process: it ties its life to its parent's, then does its job.

The parent holds the only writing end of our standard input, and the kernel closes that however the parent dies.
"""

import os
import signal
import sys
import threading


def _die_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # the supervisor made us the leader of a group of our own


def main() -> None:
    threading.Thread(target=_die_with_parent, name="farflung-lifeline", daemon=True).start()
    if sys.argv[1] == "bus":
        from farflung_services.local.bus import serve

        sys.exit(serve(int(sys.argv[2])))
    from farflung_services.cli.main import main as farflung

    farflung()


if __name__ == "__main__":
    main()
