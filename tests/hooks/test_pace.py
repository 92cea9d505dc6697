"""Real ranks, of which one may be slow."""

import json
import re
import socket

import pytest

from d2dist.cli import main
from tests.lab import Lab
from tests.support import PYTHON, TRAIN_NET

long = pytest.mark.long


@pytest.fixture
def paced(tmp_path, capsys):
    def train(*words, ranks=2):
        lab = Lab(tmp_path, "paced_config.py")
        log = lab.train(f"--num-gpus={ranks}", *words).succeeds().output
        assert main(["status", str(lab.out)]) == 0
        text = capsys.readouterr().out
        main(["status", str(lab.out), "--json"])
        return log, text, json.loads(capsys.readouterr().out)

    return train


@pytest.mark.parametrize(
    ("words", "rank", "cause"),
    [
        pytest.param("model.forward_s=[0.02,0.08]", 1, "computing", marks=pytest.mark.smoke),
        pytest.param("model.backward_s=[0.07,0]", 0, "computing", marks=long),
        pytest.param(
            "model.forward_s=[0.02,0.08] model.collective=seen", 1, "computing", marks=long
        ),
        pytest.param(
            "dataloader.train.mapper.seconds=[0,0.3] dataloader.train.num_workers=2",
            1,
            "loading",
            marks=long,
        ),
    ],
)
def test_the_log_and_status_name_a_slow_rank(paced, words, rank, cause):
    log, text, status = paced(*words.split())
    node = socket.gethostname()
    for each in (log, text):
        assert each.count(f"Rank {rank} ({node}) is slow in {cause}") == 1
        assert f"--exclude={node}" in each
    (slow,) = status["slow_ranks"]
    assert (slow["rank"], slow["node"], slow["cause"]) == (rank, node, cause)
    assert slow["ratio"] > 1.5


@pytest.mark.parametrize(
    "words",
    [
        "dataloader.train.mapper.width=[32,96]",
        # The others wait for the main rank's hook, in DDP's broadcast or in the model's collective.
        pytest.param("train.hooks.0.seconds=[0.04,0]", marks=long),
        pytest.param(
            "train.hooks.0.seconds=[0.04,0] model.collective=unseen "
            "train.ddp.broadcast_buffers=false",
            marks=long,
        ),
    ],
)
def test_a_healthy_run_names_nobody(paced, words):
    log, _, status = paced(*words.split())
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
    Lab(tmp_path, "paced_config.py")
    words = PYTHON, TRAIN_NET, "--config-file", "config.py", "model.forward_s=[0.02,0.08]"
    output = cluster.run("srun", "-w", "n2,n4", "-n2", *words, cwd=tmp_path).succeeds().output
    assert "Rank 1 (n4) is slow in computing" in output and "--exclude=n4\n" in output
