"""With this folder on PYTHONPATH, Python installs the virtual GPU as it starts. See `virtual_gpu.environment`."""

import os
import sys

if "resource_tracker" not in " ".join(sys.orig_argv):  # multiprocessing's helper, which need not wait for torch
    import virtual_gpu
    from virtual_gpu import subprocesses

    virtual_gpu.install(int(os.environ[subprocesses.COUNT]), os.environ[subprocesses.DRY] == "1")
    subprocesses.report_at_exit()
