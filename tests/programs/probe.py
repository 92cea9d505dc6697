"""Launches, has each rank write down where it is, and then has one rank misbehave if asked."""

import argparse
import ctypes
import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.utils import comm

import d2dist
from d2dist.distributed.world import evaluating


def sleep_for_ever():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


FAULTS = {
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: sys.exit(3),
    "stick": sleep_for_ever,
    "hold": hold_the_gil,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def main(args):
    rank = comm.get_rank()
    local_group = comm._LOCAL_PROCESS_GROUP
    found = {
        "rank": rank,
        "world_size": comm.get_world_size(),
        "host": socket.gethostname(),
        "local": [comm.get_local_rank(), comm.get_local_size()],
        "own_local": [d2dist.get_local_rank(), d2dist.get_nproc_per_node()],
        "node": [d2dist.get_node_rank(), d2dist.get_nnodes()],
        "local_ranks": dist.get_process_group_ranks(local_group) if local_group else [0],
        "local_hosts": comm.all_gather(socket.gethostname(), local_group),
        "folders": comm.all_gather(args.folder),
        "backend": d2dist.backend(),
        "device": str(d2dist.device()),
    }
    print(f"hello from {rank}")
    if args.quiet:
        print(f"forced from {rank}", force=True)
    if args.fault:
        workers = iter(torch.utils.data.DataLoader(range(10), num_workers=2))
        next(workers)
    comm.synchronize()
    Path(args.folder).mkdir(exist_ok=True)
    Path(args.folder, f"{rank}.json").write_text(json.dumps(found))

    if args.fault == "evaluate":
        d2dist.new_group([0])
        with evaluating():
            assert rank or d2dist.all_reduce(1, group=[0]) == 1
            time.sleep(args.seconds * (rank == 0))
            comm.synchronize()
            time.sleep(args.seconds * (rank == 0))
            comm.gather("the next evaluator's")
    elif args.fault == "stay":
        return rank == args.at and sleep_for_ever()
    elif args.fault == "return" and rank == args.at:
        return None
    elif args.fault and rank == args.at:
        FAULTS[args.fault]()
    elif args.others_sleep:
        sleep_for_ever()
    return comm.synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    for name in ("num-gpus", "num-machines", "times"):
        parser.add_argument(f"--{name}", type=int, default=1)
    for name in ("machine-rank", "at"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("timeout", "startup-timeout", "eval-timeout", "seconds"):
        parser.add_argument(f"--{name}", type=float, default=120)
    parser.add_argument("--dist-url")
    parser.add_argument("--port", type=int)
    parser.add_argument("--fault")
    parser.add_argument("--absent", help="the SLURM task that never calls launch")
    parser.add_argument("--others-sleep", action="store_true")
    parser.add_argument("--quiet", action="store_true")
    args = parser.parse_args()
    if args.absent and args.absent == os.environ["SLURM_PROCID"]:
        sys.exit()
    for _ in range(args.times):
        d2dist.launch(
            main,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            (args,),
            timedelta(seconds=args.timeout),
            startup_timeout=timedelta(seconds=args.startup_timeout),
            eval_timeout=timedelta(seconds=args.eval_timeout),
            device="cpu",
            port=args.port,
            quiet_ranks=args.quiet,
        )
    print("print is back")
