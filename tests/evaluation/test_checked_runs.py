"""The checks in whole runs: on several ranks, across a resume, and in other commands."""

import json

import numpy as np
import pytest
from PIL import Image

THAWING = """
from detectron2.engine import HookBase
class TwoParts(Oracle):
    def __init__(self, anchor):
        super().__init__(anchor)
        self.body = torch.nn.Parameter(torch.ones(()), requires_grad=False)
    def forward(self, batch):
        return {**super().forward(batch), "body": self.body * batch[0]["image_id"]}
class Thaw(HookBase):
    def __init__(self, model): self.body = model.body
    def before_step(self): self.body.requires_grad_(self.trainer.iter >= 1)
def every(model): return list(model.parameters())
model._target_, train["hooks"], dataloader["evaluator"] = TwoParts, [L(Thaw)()], None
optimizer.params = L(every)()
"""


def test_an_oddity_is_told_once_and_a_resume_repeats_what_has_changed(oracle):
    crowded = oracle.clean()
    for each in crowded["annotations"][9:]:
        each["iscrowd"] = 1
    oracle.save("train", crowded)
    assert oracle.start().succeeds().output.count("have iscrowd=1") == 1
    assert "iscrowd" not in oracle.start("--resume", "train.max_iter=3").succeeds().output
    assert len(oracle.trace("predicted", latest=True)) == 40  # none in a rehearsal
    (warning,) = json.loads(oracle.d2dist("status", "out", "--json").succeeds().output)["warnings"]
    assert "of the objects in train have iscrowd=1" in warning
    (val := oracle.clean())["categories"][0]["name"] = "wedge"
    oracle.save("val", val)
    oracle.start("--resume", "train.max_iter=4").fails("'wedge'", "skip=[evaluation]")
    assert not oracle.trace("batch", latest=True)


def test_a_list_of_test_sets_is_scored_as_several_and_no_deep_image_is_predicted_on(oracle):
    oracle.start("dataloader.test.dataset.names=[val,train]").succeeds()
    assert oracle.is_perfect("val/bbox/AP", "train/bbox/AP")
    Image.fromarray(np.full((9, 9), 1000, np.uint16)).save(oracle.cwd / "deep.png")
    oracle.d2dist("predict", "out", "deep.png", "--output=found").fails(
        "deep.png: it has more than 8 bits"
    )


def test_a_layer_that_ddp_does_not_reduce_stops_all_ranks(oracle):
    oracle.edit(THAWING)
    oracle.start("--num-gpus=2").fails("iteration 1: body. But DDP", "skip=[layers]")


@pytest.mark.long
def test_a_fault_that_one_rank_finds_stops_all(oracle):
    (train := oracle.clean())["annotations"][-1]["bbox"][0] = float("nan")
    oracle.save("train", train)
    command = oracle.start("--num-gpus=2").fails("000040.jpg", "skip=[annotations]")
    assert "Traceback" not in command.output and not oracle.trace("batch")
    oracle.start("--num-gpus=2", "d2dist.checks.skip=[annotations]").succeeds()


@pytest.mark.long
def test_a_test_set_that_one_rank_lacks_stops_all(oracle):
    oracle.edit(
        "from detectron2.data import DatasetCatalog\nfrom detectron2.utils import comm\n"
        "_load = DatasetCatalog.pop('val')\n"
        "DatasetCatalog.register('val', lambda: open('gone.json') if comm.get_rank() else _load())"
    )
    oracle.start("--num-gpus=2").fails("gone.json")


@pytest.mark.long
def test_a_resume_with_a_thawed_layer_names_it(oracle):
    oracle.edit(THAWING)
    oracle.edit("train['hooks'], optimizer.params = [], L(get_default_optimizer_params)()")
    oracle.start().succeeds()
    oracle.config.write_text(oracle.config.read_text().replace("_grad=False", "_grad=True"))
    oracle.start("--resume", "train.max_iter=3").fails("thawed: body", "train.init_checkpoint")
