"""A real Ray cluster in a network namespace that has only loopback, since a starting head looks outward."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from archives import job, wait_until, with_tmpfs

ADDRESS = "127.0.0.1:6379"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GRPC_DNS_RESOLVER": "native",
    "GLOO_SOCKET_IFNAME": "lo",
}
PROMPT = {  # a dead node is noticed in a second, not twenty
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_health_check_failure_threshold": "3",
}
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]  # which all end together
HEAD = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block", "--include-dashboard=false"]
HEAD += ["--node-ip-address=127.0.0.1", "--port=6379", "--object-store-memory=80000000"]
HEAD += ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}']
# As `ray.cluster_utils` adds a node: with Ray kept to loopback by QUIET, `ray start` starts only heads.
OTHER_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

offers = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80_000_000}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **offers), head=False)
print("Ray runtime started")
signal.pause()
"""


class Network:
    def __init__(self, holder, home, resources):
        self.holder, self.home, self.resources = holder, home, resources
        self.environment = os.environ | QUIET | PROMPT | {"HOME": str(home), "RAY_TMPDIR": str(home)}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # this cluster's own
        self.environment.pop("RAY_ADDRESS", None)

    def job(self, command, variables=None, **options):
        enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--net", "--preserve-credentials"]
        return job([*enter, *command], env=self.environment | (variables or {}), **options)

    def start_node(self, name, private, variables, head=False):
        """With one CPU, and a disk of its own at `private`. Killing what this returns kills the whole node."""
        start = HEAD if head else [sys.executable, "-uc", OTHER_NODE, ADDRESS]
        log = self.home / f"{name}.log"
        log.touch()
        logged = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *with_tmpfs(start, private, 1 << 20)]
        node = self.resources.enter_context(self.job([*OWN_PROCESSES, *logged], variables, cwd=self.home))
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, "a Ray node")
        assert node.poll() is None, log.read_text()
        return node


@contextmanager
def loopback_network():
    """Raises OSError where there can be none."""
    hold = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    with ExitStack() as resources:
        home = Path(resources.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))  # short: it holds sockets
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        holder = resources.enter_context(job(hold, stdin=subprocess.PIPE))
        if holder.stdout.readline() != "ready\n":
            raise OSError(holder.stderr.read().strip())
        network = Network(holder, home, resources)
        with network.job([*OWN_PROCESSES, "true"]) as trial:
            if trial.wait():
                raise OSError(trial.stderr.read().strip())
        yield network
