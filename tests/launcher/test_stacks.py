import os
import re
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep
from types import SimpleNamespace

import torch.distributed as dist

from d2dist.launcher import stacks
from tests.support import on_ranks


def test_a_rank_that_fell_behind_shows_its_own_stack(monkeypatch):
    def check(_):
        heartbeat = stacks.Heartbeat(timeout_s=100)
        heartbeat.beat()

        def ask():
            sleep(0.1)
            heartbeat.beat()
            return heartbeat.stack_dump()

        def stack_dump():
            with ThreadPoolExecutor() as pool:
                answer = pool.submit(ask)
                sleep(0.3)
                return answer.result()

        assert stack_dump() == ""
        monkeypatch.setattr(stacks.time, "monotonic", lambda: monotonic() + 95)
        assert "in stack_dump" in stack_dump()
        dist.barrier()
        assert stack_dump() == ""
        heartbeat.stop()

    on_ranks(1, check)


def test_stacks_are_printed_when_beats_stop_just_after_a_fork(monkeypatch, capfd):
    monkeypatch.setattr(stacks, "_SHORTEST_SILENCE_S", 0.2)
    heartbeat = stacks.Heartbeat(timeout_s=0)

    def printed_after_a_fork():
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        sleep(0.6)
        return capfd.readouterr().err

    heartbeat.beat()
    assert "in printed_after_a_fork" in printed_after_a_fork()
    heartbeat.stop()
    assert "Timeout" not in printed_after_a_fork()


def test_under_nccl_a_rank_whose_gpu_never_drains_is_waiting(monkeypatch):
    def state(drains_after_s):
        stream = SimpleNamespace(synchronize=lambda: sleep(drains_after_s))
        monkeypatch.setattr("torch.cuda.default_stream", lambda _: stream)
        return stacks.main_thread_report().state

    monkeypatch.setattr(stacks, "_IN_A_COLLECTIVE", re.compile("^$"))
    monkeypatch.setattr(stacks.identity, "backend", lambda: "nccl")
    assert (state(0), state(3)) == ("running", "waiting")
