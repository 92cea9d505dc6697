import json

import pytest
import torch
from omegaconf import OmegaConf

from d2dist import config_values
from d2dist.config.changes import differences


def values(monkeypatch, tree, **env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return config_values(OmegaConf.create(tree))


def test_no_way_through_the_config_shows_the_value(monkeypatch):
    model = {
        "direct": "${oc.env:A}",
        "referred": "${.direct}",
        "inside": "Bearer ${helper.a}",
        "listed": [1, "${oc.env:A}"],
        "nested": [{"a": "${oc.env:A}"}],
        "decoded": "${oc.decode:${oc.env:B}}",
        "selected": "${oc.select:helper.a}",
        "default": "${oc.env:D2DIST_UNSET,plain}",
        "whole": "${helper}",
    }
    tree = {"model": model, "helper": {"a": "${oc.env:A}", "b": 2}}
    found = values(monkeypatch, tree, A="s3cr3t", B="{user: s3cr3t}")
    assert "s3cr3t" not in json.dumps(found)
    assert (found["model.default"], found["model.whole.b"]) == ("plain", 2)


@pytest.mark.parametrize(
    ("key", "variable", "old", "new", "is_a_change"),
    [
        ("optimizer.lr", "LR", "0.1", "0.2", True),
        ("optimizer.lr", "LR", "0.1", "0.1", False),
        ("model.backbone", "NET", "r50", "r101", True),
        ("model.queries", "NUM_TOKEN", "100", "300", True),
        ("train.init_checkpoint", "WEIGHTS", "/a/r50.pkl", "/a/r101.pkl", True),
        ("train.init_checkpoint", "WEIGHTS", "/a/r50.pkl", "/b/r50.pkl", False),
        ("model.login", "HF_TOKEN", "hf_a", "hf_b", False),
        ("model.loss", "LOSS_KEY", "giou", "l1", True),
        ("model.login", "WANDB_KEY", "a" * 40, "b" * 40, False),
        ("model.note", "SLURMD_NODENAME", "n1", "n2", False),
        ("model.token", "HF", "hf_a", "hf_b", False),
        ("dataloader.train.root", "TMPDIR", "/a", "/b", False),
    ],
)
def test_a_change_counts_where_it_decides_the_experiment(
    monkeypatch, key, variable, old, new, is_a_change
):
    OmegaConf.update(tree := OmegaConf.create(), key, f"${{oc.env:{variable}}}")
    before, now = (values(monkeypatch, tree, **{variable: each}) for each in (old, new))
    for stored in (before, {key: old}):  # format 2 holds the value itself
        changes = differences(stored, now)
        assert [each.affects_training for each in changes] == [True] * is_a_change
        assert not any(old in str(each) or new in str(each) for each in changes)


def test_a_renewed_token_is_nowhere_and_blocks_nothing(scalar):
    scalar.edit("model.token = '${oc.env:SOME_TOKEN}'")
    stopped = scalar.start(job=9, faults={"step 2": "SIGUSR1"}, env={"SOME_TOKEN": "s3cr3t-1"})
    logs = [stopped.wait().output]
    logs += [scalar.start(job=9, restart=1, env={"SOME_TOKEN": "s3cr3t-2"}).succeeds().output]
    written = [each.read_bytes() for each in scalar.cwd.glob("**/*") if each.is_file()]
    assert not any(b"s3cr3t" in each for each in [*written, *map(str.encode, logs)])
    final = torch.load(scalar.folder / "model_final.pth")
    final["d2dist"]["config"]["model.token"] = "s3cr3t-0"  # as format 2 has it
    torch.save(final, scalar.folder / "model_final.pth")
    assert (
        "s3cr3t" not in scalar.start("--resume", env={"SOME_TOKEN": "s3cr3t-3"}).succeeds().output
    )
