"""Launch beside a bare `init_process_group`, and the rendezvous's cost at 64 and 1,024 ranks."""

import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from d2dist.cluster.placement import Placement
from d2dist.cluster.topology import RankInfo
from d2dist.launcher import connection
from d2dist.launcher.watchdog import Watchdog

# Both import what any detectron2 script has imported by the time it launches.
_IMPORTS = "import detectron2.utils.comm, torch.distributed as dist; "
PROGRAMS = {
    "init_process_group": "dist.init_process_group('gloo'); dist.barrier(); "
    "dist.destroy_process_group()",
    "d2dist.launch": "import d2dist; d2dist.launch(dist.barrier, device='cpu')",
}


def wall_time(program: str, ranks: int = 4) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
    command, start = [sys.executable, "-c", _IMPORTS + program], time.perf_counter()

    def run(rank: int) -> None:
        subprocess.run(command, env={**env, "RANK": str(rank)}, capture_output=True, check=True)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
    return time.perf_counter() - start


def rendezvous(size: int) -> str:
    """The real rendezvous over loopback, with a thread for each rank."""
    places = [
        Placement("local", f"{os.getpid()} {size}", rank, size, rank == 0) for rank in range(size)
    ]
    ranks = [Watchdog(place, 600, print) for place in places]
    send = mock.patch.object(
        connection.Connection,
        "send_encoded",
        autospec=True,
        side_effect=connection.Connection.send_encoded,
    )
    with send as sent, ThreadPoolExecutor(size) as pool:
        infos = [RankInfo(n, size, f"n{n // 8}", "gloo") for n in range(size)]
        list(pool.map(lambda rank, info: rank.rendezvous(info, 300), ranks, infos))
        messages = len(sent.call_args_list)
        list(pool.map(lambda rank: rank.leave(300, 300), ranks))
        list(pool.map(Watchdog.__exit__, ranks))
    return f"{size} ranks: {messages / size:g} messages a rank"


def main() -> None:
    rounds = [[wall_time(program) for program in PROGRAMS.values()] for _ in range(5)]
    for name, times in zip(PROGRAMS, zip(*rounds, strict=True), strict=True):
        print(f"{name}, 4 ranks, start to exit: {statistics.median(times):.2f} s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in (64, 1024):
        print(rendezvous(size))


if __name__ == "__main__":
    main()
