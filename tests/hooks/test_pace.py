"""From real ranks' times to the log and `status`. tests/cluster tests the rule for slow ranks."""

import json
import re
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from d2dist.cli import main
from d2dist.training import pass_timer
from tests.runs import Run

long = pytest.mark.long
NO_WORKERS = "dataloader.train.num_workers=0"


@pytest.fixture
def paced(tmp_path, capsys):
    def train(*words, ranks=2, **env):
        run = Run(tmp_path, "paced_config.py")
        log = run.start(f"--num-gpus={ranks}", *words, env=env).succeeds().output
        assert main(["status", str(run.folder)]) == 0
        text = capsys.readouterr().out
        main(["status", str(run.folder), "--json"])
        return log, text, json.loads(capsys.readouterr().out)

    return train


@pytest.mark.parametrize(
    ("words", "rank", "cause"),
    [
        pytest.param("model.forward_s=[0.02,0.08]", 1, "computing", marks=pytest.mark.smoke),
        pytest.param("model.backward_s=[0.07,0]", 0, "computing", marks=long),
        pytest.param("dataloader.train.mapper.seconds=[0,0.3]", 1, "loading", marks=long),
    ],
)
def test_the_log_and_status_name_a_slow_rank(paced, words, rank, cause):
    log, text, status = paced(words, NO_WORKERS, PRETEND=1)
    node = socket.gethostname()
    for each in (log, text):
        assert each.count(f"Rank {rank} ({node}) is slow in {cause}") == 1
        assert f"--exclude={node}" in each
    (slow,) = status["slow_ranks"]
    assert (slow["rank"], slow["node"], slow["cause"]) == (rank, node, cause)
    assert slow["ratio"] > 1.5


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["d2dist.sampler.group_by=stock"], marks=long),
        pytest.param(["dataloader.train.collate_fn=${as_a_dict}"], marks=long),
    ],
)
def test_a_healthy_run_names_nobody(paced, more):
    words = "dataloader.train.mapper.widths=[16,24,32,48,64]", "model.power=2", NO_WORKERS
    log, _, status = paced(*words, *more, PRETEND=1)
    assert "--exclude" not in log and status["slow_ranks"] == []
    assert status["attempts"][0]["slow_ranks"] == []  # it was judged


@long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wait_for_data_on_all_ranks_names_the_setting(paced, ranks):
    slow = "dataloader.train.mapper.seconds=[0.18,0.2]"
    log, text, status = paced(slow, f"dataloader.train.total_batch_size={ranks}", ranks=ranks)
    for each in (log, text):
        assert re.search(r"\d+% of their time waiting for data. Raise dataloader.train.num_w", each)
    assert status["slow_ranks"] == [] and 0.4 < status["data_wait"]["share"] < 0.95


@long
def test_idle_workers_are_told_to_load_further_ahead(paced):
    step = "model.forward_s=[0.01] dataloader.train.total_batch_size=12"
    words = *step.split(), "dataloader.train.mapper.seconds=[0.005]"
    log, _, _ = paced(*words, "train.max_iter=30", ranks=1)
    advice = re.search(r"Raise (dataloader.train.prefetch_factor) to (12)\.", log)
    log, _, _ = paced(*words, "train.max_iter=30", "=".join(advice.groups()), ranks=1)
    assert f"Raise {advice[1]}" not in log  # on a busy machine, some wait is left


@long
def test_the_node_has_slurms_name(cluster, tmp_path):
    run, srun = Run(tmp_path, "paced_config.py"), cluster.srun("-w", "n2,n4", "-n2")
    command = run.start("model.forward_s=[0.02,0.08]", launch=srun, env={"PRETEND": 1})
    output = command.succeeds().output
    assert "Rank 1 (n4) is slow in computing" in output and "--exclude=n4\n" in output


def test_a_pass_is_timed_without_its_wait_in_a_collective(monkeypatch):
    def spend(seconds):
        now[0] += seconds

    now, model = [1.0], torch.nn.Linear(1, 1)
    monkeypatch.setattr(pass_timer, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(dist, "all_reduce", spend)
    model.register_forward_hook(lambda *_: spend(2) or dist.all_reduce(50) or spend(1))
    with pass_timer.PassTimer(model) as timer:
        model(torch.ones(1)).backward()
        spend(70)
        assert timer.take() == 3
