"""Starts launchers and ranks by forking a process that has imported torch, which saves seconds at each start.

Only the `exec` is left out. Each process runs what its command line names, as a child of its launcher.
"""

import atexit
import ctypes
import gc
import itertools
import os
import runpy
import signal
import socket
import subprocess
import sys
import traceback
import warnings

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CLONE_NEWUTS = 0x04000000


class Forked(subprocess.Popen):
    """`python -m MODULE ...` or `python SCRIPT ...` in a session of its own. `setup` runs in the child first."""

    def __init__(self, command, environment, setup=lambda: None):
        self._environment, self._setup = dict(environment), setup
        super().__init__(command)

    def _execute_child(self, command, *_):
        sys.stdout.flush()
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return
        status = 1
        try:
            self._become(list(itertools.dropwhile("-u".__eq__, command[1:])))
            status = 0
        except SystemExit as exit:
            status = exit.code or 0
            if not isinstance(status, int):
                print(status, file=sys.stderr)
                status = 1
        except BaseException:
            traceback.print_exc()
        finally:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(status)

    def _become(self, words):
        gc.freeze()  # The parent's garbage must not close descriptors that are about to be used again.
        atexit._clear()
        os.setsid()
        self._setup()
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        for number in signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(self._environment)
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
            runpy.run_path(words[0], run_name="__main__")


def fork_ranks():
    """Make torch's elastic launcher, and so both naught and torchrun, fork their ranks."""
    SubprocessHandler._popen = lambda self, command, environment: Forked(command, environment)


def enter_host(pid, address):
    """Join the network of a process. As on a real host, the host's name then leads to its outer address."""
    for kind in "user", "net":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if LIBC.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of process {pid}")
    if LIBC.unshare(_CLONE_NEWUTS):
        raise OSError(ctypes.get_errno(), "cannot take a host name of its own")
    socket.sethostname(address)


def end_with_parent():
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def adopt_orphans():
    """Whatever a launcher leaves running becomes a child of this process, where it can be found."""
    LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)
