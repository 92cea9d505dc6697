"""The nodes and the step that SLURM has given this process, whichever launcher started it."""

import contextlib
import socket
import subprocess
from dataclasses import replace

from d2dist.cluster import scontrol
from d2dist.cluster.hostlist import expand_hosts
from d2dist.cluster.placement import Environment, Placement
from d2dist.errors import LaunchError


def with_reachable_nodes(placement: Placement, env: Environment) -> Placement:
    """Add other addresses for a node of the job whose `NodeName` does not resolve."""
    listed = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    addresses = list(placement.endpoint.addresses)
    if placement.nnodes == 1 or not listed:
        return placement
    for name in set(expand_hosts(listed)).intersection(addresses):
        if _resolves(name):  # scontrol is a last resort: a thousand ranks would call it at once
            continue
        with contextlib.suppress(LaunchError):
            node = scontrol.show("node", name)
            addresses += [node[key] for key in ("NodeAddr", "NodeHostName") if key in node]
        # For containers without scontrol. In a batch job, srun itself runs on the first node.
        addresses += filter(None, [env.get("SLURM_LAUNCH_NODE_IPADDR")])
    endpoint = replace(placement.endpoint, addresses=tuple(dict.fromkeys(addresses)))
    return replace(placement, endpoint=endpoint)


def kill_step(env: Environment) -> None:
    job, step = env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID", "")
    if job.isdecimal() and step.isdecimal():
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            # Without --ctld, scancel calls each node itself, and may die with the step halfway.
            command = ["scancel", "--ctld", "--signal=KILL", f"{job}.{step}"]
            subprocess.run(command, timeout=5, capture_output=True)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except (socket.gaierror, UnicodeError):
        return False
