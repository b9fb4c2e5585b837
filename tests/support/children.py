"""Runs a function in a forked process, which may be killed or starved."""

import itertools
import os
import signal
import sys
import traceback

import pytest
import torch

forks = pytest.mark.skipif(sys.platform != "linux", reason="it forks")
KILLED = -9


def status_of(function):
    """Returns 0, 1 if the function raised, or minus the signal that ended the process."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        function()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def killed_at_rename(number, function):
    def run():
        renames = itertools.count()
        sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == number and os.kill(os.getpid(), 9))
        function()

    return status_of(run)
