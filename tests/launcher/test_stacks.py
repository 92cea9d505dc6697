import re
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep
from types import SimpleNamespace

import torch.distributed as dist

from d2dist.launcher import stacks
from tests.support import on_ranks


def test_a_rank_that_fell_behind_shows_its_own_stack(monkeypatch):
    def check(_):
        pulse = stacks.Pulse(timeout_s=100)
        pulse.beat()

        def ask():
            sleep(0.1)
            pulse.beat()
            return pulse.confession()

        def confession():
            with ThreadPoolExecutor() as pool:
                answer = pool.submit(ask)
                sleep(0.3)
                return answer.result()

        assert confession() == ""
        monkeypatch.setattr(stacks.time, "monotonic", lambda: monotonic() + 95)
        assert "in confession" in confession()
        dist.barrier()
        assert confession() == ""
        pulse.stop()

    on_ranks(1, check)


def test_under_nccl_a_rank_whose_gpu_never_drains_is_waiting(monkeypatch):
    def state(drains_after_s):
        stream = SimpleNamespace(synchronize=lambda: sleep(drains_after_s))
        monkeypatch.setattr("torch.cuda.default_stream", lambda _: stream)
        return stacks.main_thread_report().state

    monkeypatch.setattr(stacks, "_IN_A_COLLECTIVE", re.compile("^$"))
    monkeypatch.setattr(stacks.identity, "backend", lambda: "nccl")
    assert (state(0), state(3)) == ("running", "waiting")
