import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from omegaconf import OmegaConf

from d2dist import D2DistError, config_values
from d2dist.checkpoint.untrusted import reading_safely
from d2dist.config.changes import differences
from d2dist.config.roles import Role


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


@pytest.mark.parametrize("variable", ["LR", "HF_TOKEN", "SLURMD_NODENAME"])
@pytest.mark.parametrize("key", ["optimizer.lr", "model.token", "model.data_dir"])
def test_a_variable_counts_whatever_it_is_called_and_never_shows(monkeypatch, key, variable):
    OmegaConf.update(tree := OmegaConf.create(), key, f"${{oc.env:{variable}}}")
    before, now = (values(monkeypatch, tree, **{variable: text}) for text in ("s3cr3t", "s4cr4t"))
    for stored in (before, {key: "s3cr3t"}):  # format 2 holds the value itself
        assert differences(stored, before) == []
        (change,) = differences(stored, now)
        assert change.role is Role.TRAINING
        assert "cr" not in f"{change} {change.old}"


def test_a_renewed_token_is_nowhere_and_blocks_nothing_once_it_is_ignored(scalar):
    scalar.edit("model.token = '${oc.env:TOKEN}'; d2dist = dict(resume=dict(ignore=['*.token']))")
    stopped = scalar.start(job=9, faults={"step 2": "SIGUSR1"}, env={"TOKEN": "s3cr3t-1"})
    logs = [stopped.wait().output]
    logs += [scalar.start(job=9, restart=1, env={"TOKEN": "s3cr3t-2"}).succeeds().output]
    written = [path.read_bytes() for path in scalar.cwd.glob("**/*") if path.is_file()]
    assert not any(b"s3cr3t" in data for data in [*written, *map(str.encode, logs)])


def test_a_checkpoint_holds_nothing_that_was_written_or_typed_and_alone_needs_a_config(scalar):
    scalar.edit("model.token = 's3cr3t-written'; trace('loaded')")
    scalar.start("train.hooks.1.label=s3cr3t-typed").succeeds()
    assert not any(b"s3cr3t" in data for data in scalar.files("*.pth").values())
    shutil.copy(scalar.folder / "model_final.pth", scalar.cwd / "shared.pth")
    scalar.d2dist("eval", "shared.pth").fails("Add --config-file")
    assert not scalar.trace("loaded", latest=True)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["a.pkl", "a.pth", "a.pyth", "tensor.pkl"])
def test_a_strangers_file_is_read_as_plain_data(tmp_path, monkeypatch, name):
    def load(extra):
        weight = np.ones((1, 1), np.float32) if name == "a.pkl" else torch.ones(1, 1)
        state = {"model": {"weight": weight}, "model_state": {"weight": weight}, "extra": extra}
        with open(name, "wb") as file:
            (pickle.dump if name.endswith("pkl") else torch.save)(state | {"__author__": ""}, file)
        with reading_safely(name):
            DetectionCheckpointer(model := torch.nn.Linear(1, 1, False)).load(name)
        return model.weight.item()

    monkeypatch.chdir(tmp_path)
    assert load(None) == 1
    with pytest.raises(D2DistError, match="could run code"):
        load(MakesAFolder())
    assert not (tmp_path / "marker").exists()
