"""Installs the stand-in in each Python process of a rehearsal."""

import atexit
import os
import sys

from tests.stand_in import controls, matmuls, operators


@atexit.register
def _fail_on_faults():
    if faults := controls.take_faults():
        print(*dict.fromkeys(faults), sep="\n", file=sys.stderr, flush=True)
        os._exit(1)


operators.install(left_out=matmuls.TORCHS)
matmuls.install()
