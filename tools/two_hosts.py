"""Two hosts on one machine: network namespaces that are joined by a veth pair. Needs iproute2 and util-linux."""

import contextlib
import json
import subprocess

INTERFACE = "link0"
ADDRESSES = "10.9.0.1", "10.9.0.2"


class Unavailable(RuntimeError):
    """This machine does not allow such namespaces."""


class Hosts:
    def __init__(self, holders):
        self.holders = holders  # a process in each host's namespaces

    def on(self, host, *command):
        """The command line that runs `command` on a host, 0 or 1."""
        return ["nsenter", f"--target={self.holders[host].pid}", "-U", "-n", "--preserve-credentials", *command]

    def torchrun(self, host, python, ranks_each, *arguments, port=29500):
        """The command line that starts one host's ranks of a job on both."""
        launcher = [python, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={host}"]
        launcher += [f"--nproc-per-node={ranks_each}", f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
        return self.on(host, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", *launcher, *arguments)

    def run(self, host, line):
        return subprocess.run(self.on(host, *line.split()), check=True, capture_output=True, text=True).stdout

    def limit(self, bytes_per_second):
        """Limit the link, in each direction."""
        rate, burst = int(8 * bytes_per_second), max(2**17, int(bytes_per_second / 500))
        for host in 0, 1:
            self.run(host, f"tc qdisc replace dev {INTERFACE} root tbf rate {rate}bit burst {burst} latency 200ms")

    def cut(self):
        """Drop every packet from now on, as a pulled cable does."""
        self.run(1, f"ip link set {INTERFACE} down")

    def mend(self):
        self.run(1, f"ip link set {INTERFACE} up")

    def sent(self, host):
        """The bytes that a host has put on the link so far."""
        return json.loads(self.run(host, f"ip -json -s link show {INTERFACE}"))[0]["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def two_hosts():
    """The namespaces need no privilege, and go with this process however it ends."""
    holders = []
    hosts = Hosts(holders)

    def hold(command):
        holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        if not holders[-1].stdout.readline():
            raise OSError(holders[-1].stderr.read().decode().strip())

    try:
        try:
            waiting = "sh", "-c", "echo ready; read end"
            hold(["unshare", "--map-root-user", "--net", *waiting])
            hold(hosts.on(0, "unshare", "--net", *waiting))
            hosts.run(0, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {holders[1].pid}")
            for host, address in enumerate(ADDRESSES):
                hosts.run(host, f"ip address add {address}/24 dev {INTERFACE}")
                hosts.run(host, f"ip link set {INTERFACE} up")
                hosts.run(host, "ip link set lo up")
            hosts.limit(4e9)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"network namespaces cannot be used here: {getattr(error, 'stderr', error)}") from error
        yield hosts
    finally:
        for holder in holders:
            holder.communicate(b"")
