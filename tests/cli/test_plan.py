import re

import pytest

from d2dist.cli import plan

CONFIG = """
from detectron2.config import LazyCall as L
from torch.nn import Identity

from tests.loader.mappers import stock
from tests.loader.test_window import SCALES, with_objects

model = L(Identity)()
dataloader = dict(
    train=dict(
        dataset=L(with_objects)(spread=0.1), mapper=L(lambda: stock(SCALES))(), total_batch_size=8
    )
)
"""


@pytest.mark.parametrize("overrides", [[], ["d2dist.sampler.window_steps=2000"]])
def test_a_small_window_is_explained_and_its_advice_works(tmp_path, capsys, overrides):
    (tmp_path / "config.py").write_text(CONFIG)
    plan.main(["--config-file", str(tmp_path / "config.py"), "--ranks", "2", *overrides])
    output = capsys.readouterr().out
    share = float(re.search(r"\nd2dist +([\d.]+) ", output)[1])
    assert ("objects' sizes." in output) == (share < 0.95) == (not overrides)
