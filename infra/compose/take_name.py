"""Run a command as the first of learner-1, learner-2, ... that is free: take_name.py FOLDER COMMAND...

Compose tells a replica no stable name, and a learner needs one to find its saved state. A name is a lock on a file in
a folder that the replicas share, so it comes free when its holder ends in any way.
"""

import fcntl
import itertools
import os
import sys

folder, *command = sys.argv[1:]
for number in itertools.count(1):
    name = f"learner-{number}"
    lock = os.open(os.path.join(folder, name), os.O_CREAT | os.O_RDWR, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
    else:
        print(f"this container, {os.uname().nodename}, is the run's {name}", flush=True)
        os.set_inheritable(lock, True)
        os.execvpe(command[0], command, os.environ | {"FARFLUNG_LEARNER": name})
