import re

import pytest

from d2dist.cli import plan

CONFIG = """
from detectron2.config import LazyCall as L

from tests.training.micro_models import RECORDS, Mapper, Model

model = L(Model)()
dataloader = dict(train=dict(dataset=L(lambda: RECORDS)(), mapper=L(Mapper)(), total_batch_size=8))
train = dict(device="cpu")
"""


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Each row's columns by its name, and the text below them."""
    monkeypatch.setattr("d2dist.reports.forecast._STEPS", 60)

    def run(*words):
        (tmp_path / "config.py").write_text(CONFIG)
        plan.main(["--config-file", str(tmp_path / "config.py"), *words])
        _, table, notes = capsys.readouterr().out.split("\n\n")
        rows = [re.split(r"  +", line) for line in table.splitlines()[2:]]
        return {name: columns for name, *columns in rows}, " ".join(notes.split())

    return run


def test_it_compares_stock_each_size_and_the_window(report, tmp_path):
    rows, notes = report("--ranks=2", f"--plot={tmp_path}/steps.png")
    names = ["stock", "unsplit", "micro-batches of 2", "micro-batches of 1 *"]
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
        (["--ranks=4", "train.device=cuda"], "unsplit"),
        (["--ranks=3", "d2dist.step.micro_batch_size=2"], "micro-batches of 2"),
        (["d2dist.sampler.window_steps=8"], "window of 8 steps"),
        (["d2dist.sampler.group_by=stock"], "stock"),
        (["dataloader.train._target_=builtins.dict"], "stock"),
        (["dataloader.train.window_steps=4", "dataloader.train.rank=3"], "window of 4 steps"),
        (["dataloader.train.square_size=64", "--ranks=4"], "unsplit"),
        (["--ranks=4", "train.ddp.static_graph=true"], "unsplit"),
    ],
)
def test_it_marks_what_a_run_would_use(report, words, marked):
    assert [name for name in report(*words)[0] if "*" in name] == [f"{marked} *"]


@pytest.mark.parametrize(
    ("words", "undoing"),
    [
        ([], ""),
        (["d2dist.sampler.group_by=stock"], "d2dist.sampler.group_by=shape "),
        (["d2dist.sampler.window_steps=8"], "d2dist.sampler.window_steps=1 "),
    ],
)
def test_measure_names_the_overrides_for_the_fastest(report, monkeypatch, words, undoing):
    clock = [0.0]

    def costing_a_second(self, batch):
        clock[0] += 1 + len(batch) ** 2 / 4
        return {"loss": self.conv.weight.sum()}

    monkeypatch.setattr("tests.training.micro_models.Model.forward", costing_a_second)
    monkeypatch.setattr("d2dist.reports.trial_passes.perf_counter", lambda: clock[0])
    rows, notes = report("--ranks=2", "--measure", *words)
    assert float(rows["micro-batches of 2"][3].split()[0]) == pytest.approx(4000, rel=0.08)
    assert notes.endswith(f"Use {undoing}d2dist.step.micro_batch_size=2")
