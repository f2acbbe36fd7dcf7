"""Several hosts in name only. Where a real link is needed, `two_hosts` in tools/ makes one."""

from unittest import mock

import torch.distributed as dist

from naught.comm import selection


def pretending(hosts):
    """In this context rank r takes itself to be on the host `hosts[r]`."""
    return mock.patch.object(selection, "this_host", lambda: hosts[dist.get_rank()])
