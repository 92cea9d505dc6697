import re

import pytest

from d2dist.cli import plan

CONFIG = """
from detectron2.config import LazyCall as L

from tests.training.micro_models import RECORDS, Mapper, Model, segmentor

model, own_model = L(segmentor)(), L(Model)()
portraits = L(lambda: [n for n, r in enumerate(RECORDS) if r["height"] == 640])()
dataloader = dict(train=dict(dataset=L(lambda: RECORDS)(), mapper=L(Mapper)(), total_batch_size=8))
train = dict(device="cpu")
"""


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Each row's columns by its name, and the text below them."""
    monkeypatch.setattr("d2dist.reports.forecast._STEPS", 60)
    monkeypatch.setattr("d2dist.batching.estimate._DRAWS", 512)
    monkeypatch.setattr("d2dist.batching.auto._PASS_PIXELS", 0)  # its images are tiny

    def run(*words):
        (tmp_path / "config.py").write_text(CONFIG)
        plan.main(["--config-file", str(tmp_path / "config.py"), *words])
        _, table, notes = capsys.readouterr().out.split("\n\n", 2)
        rows = [re.split(r"  +", line) for line in table.splitlines()[2:]]
        return {name: columns for name, *columns in rows}, " ".join(notes.split())

    return run


def test_it_compares_stock_each_size_and_the_window(report, tmp_path):
    rows, notes = report("--ranks=2", f"--plot={tmp_path}/steps.png")
    names = ["stock", "unsplit, by orientation", "micro-batches of 2", "micro-batches of 1 *"]
    assert list(rows) == [*names, "window of 2000 steps"]
    assert float(rows["stock"][0]) < 0.6 < float(rows[names[2]][0]) < 0.9 < float(rows[names[3]][0])
    assert [rows[name][1] for name in names] == ["1", "1", "2", "4"]
    assert rows[names[3]][2].startswith(("1 x 24 x 36", "1 x 36 x 24"))
    assert "4 micro-batches of 1 image (auto: useful share" in notes
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "marked"),
    [
        (["--ranks=2", "train.device=cuda"], "unsplit, by orientation"),
        (["--ranks=2", "model=${own_model}"], "unsplit, by orientation"),
        (["--ranks=2", "d2dist.step.micro_batch_size=4"], "unsplit, by orientation"),
        (["--ranks=3", "d2dist.step.micro_batch_size=2"], "micro-batches of 2"),
        (["d2dist.sampler.window_steps=8"], "window of 8 steps"),
        (["d2dist.sampler.group_by=stock"], "stock"),
        (["dataloader.train._target_=builtins.dict"], "stock"),
        (["dataloader.train.window_steps=4", "dataloader.train.rank=3"], "window of 4 steps"),
        (["dataloader.train.square_size=64", "--ranks=2"], "unsplit, by orientation"),
        (["--ranks=4", "train.ddp.static_graph=true", "d2dist.sampler.window_steps=1"], "unsplit"),
    ],
)
def test_it_marks_what_a_run_would_use(report, words, marked):
    assert [name for name in report(*words)[0] if "*" in name] == [f"{marked} *"]


def test_it_says_when_a_trial_will_choose(report):
    assert "A trial at start-up" in report("train.device=cuda")[1]
    assert "A trial at start-up" not in report("train.device=cuda", "d2dist.step.trial=false")[1]


def test_it_forecasts_the_configs_own_sampler(report):
    rows, notes = report("--ranks=2", "dataloader.train.sampler=${portraits}")
    assert all(columns[2].split(" x ")[2].startswith("24") for columns in rows.values())
    assert "4 micro-batches of 1 image" in notes


@pytest.mark.parametrize(
    ("words", "marked", "ending"),
    [
        (["train.device=cpu", "d2dist.step.trial=true"], "micro-batches of 2", "[]"),
        (["d2dist.sampler.group_by=stock"], "stock", "also needs d2dist.sampler.group_by=shape"),
        (["d2dist.sampler.window_steps=8"], "window of 8 steps", "d2dist.sampler.window_steps=1"),
        (["model=${own_model}"], "unsplit, by orientation", "may change what it computes."),
    ],
)
@pytest.mark.long
def test_measure_runs_the_trial_on_every_size(report, monkeypatch, words, marked, ending):
    clock = [0.0]

    def costing(self, batch):
        clock[0] += 0.001 * (1 + len(batch) ** 2 / 4)
        return {"loss": next(self.parameters()).sum()}

    monkeypatch.setattr(
        "d2dist.training.trainer.Trainer.compute_losses", lambda *a: costing(a[0].model, a[1])
    )
    monkeypatch.setattr("d2dist.training.stand_in.StandIn._clock", lambda _: clock[0])
    rows, notes = report("--ranks=2", "--measure", *words)
    assert f"{marked} *" in rows
    assert "micro-batches of 2 4 ms kept" in notes
    assert "repeat its result: d2dist.step.micro_batch_size=2 d2dist.step.speedups=[]" in notes
    assert notes.endswith(ending)
