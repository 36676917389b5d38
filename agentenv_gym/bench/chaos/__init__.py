"""`bench chaos`: graded episodes on two Ray nodes, while things are killed, cut and filled.

testbed   the servers, the nodes and their disks
tasks     the images and tasks, and what each episode should print and earn
faults    what is done to the testbed
player    the episodes, forks and snapshots, each of which is checked
run       all of that for some minutes, and its report
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.host import privileges, programs
from agentenv_gym.images.system.build import build_guest
from agentenv_gym.settings import PREFIX, NodeSettings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm import backend_name, firecracker_release

REPORT = "report.json"
OUTER_NAMESPACE = "CHAOS_OUTER_NAMESPACE"
"""The variable by which the run makes sure that it has left its starter's processes behind."""

# In these namespaces a fault can reach no other process, mount or server, and all end with the run.
_NAMESPACES = ("--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
# The shell stays as process 1, which has to reap the orphans.
_INIT = ("/bin/sh", "-c", '"$@"; exit', "sh")
_REPLACED_VARIABLES = (PREFIX, "AWS_", "RAY_")


@dataclass(frozen=True)
class Plan:
    """What one run does.

    Attributes:
        outage_seconds: If given, the only fault is that the store and the registry are both down
            for this long, in the middle of the run.
    """

    minutes: float
    seed: int
    outage_seconds: float | None = None


def run_isolated(plan: Plan, node: NodeSettings) -> dict[str, Any]:
    """Run in namespaces of our own, and return the report. Its `problems` should be empty."""
    if missing := privileges.lacking("SYS_ADMIN", "NET_ADMIN"):
        raise SetupError(f"bench chaos needs root, or the capabilities {' and '.join(missing)}")
    # This needs the network, which the run does not have.
    build_guest(Cache.of(node))
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_REPLACED_VARIABLES)}
    kept = {"BACKEND": backend_name(node), "CACHE_DIR": node.cache_dir}
    if firecracker := firecracker_release.locate(node):
        kept["FIRECRACKER"] = firecracker
    variables |= {PREFIX + name: str(value) for name, value in kept.items()}
    variables[OUTER_NAMESPACE] = os.readlink("/proc/self/ns/pid")
    setpriv, unshare = (programs.require(x, "run bench chaos") for x in ("setpriv", "unshare"))
    with TemporaryDirectory(prefix="agentenv-chaos-") as work:
        inside = [sys.executable, "-m", f"{__name__}.run", json.dumps(asdict(plan)), work]
        argv = [setpriv, "--pdeathsig=KILL", unshare, *_NAMESPACES, *_INIT, *inside]
        if code := subprocess.run(argv, env=variables, stdout=sys.stderr).returncode:
            raise HostError(f"bench chaos hung or broke down (exit code {code}): see its output")
        return dict(json.loads(Path(work, REPORT).read_bytes()))
