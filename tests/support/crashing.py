"""`python -m tests.support.crashing OLD FOLDER CALL`: kill CALL before each of its changes to the disk, in turn.

CALL is Python that writes to `out`. The Nth try starts from a copy of OLD, and leaves FOLDER/N.
"""

import os
import shutil
import signal
import sys
from itertools import count

import vlmprep.api
import vlmprep.run.summary  # noqa: F401  # Imported once here, and not in each of the forked runs.
from vlmprep.dataset.copy import copy_dataset  # noqa: F401  (CALL may use these.)
from vlmprep.engine.progress import Reporter
from vlmprep.storage import Location  # noqa: F401


def die_at(moment):
    changes = count()

    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main(old, folder, call):
    for moment in count():
        out = shutil.copytree(old, f"{folder}/{moment}")
        if not (child := os.fork()):
            die_at(moment)
            eval(call, {**globals(), "reporter": Reporter(), "out": out})
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
