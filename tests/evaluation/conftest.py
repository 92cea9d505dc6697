import json
import shutil

import pytest

from tests.commands import Forked
from tests.lab import Lab
from tests.support import PYTHON, ROOT, json_lines


class Oracle(Lab):
    """A lab with programs/oracle_config.py, and 40 images that are both its train and test set."""

    def __init__(self, path, datasets):
        super().__init__(path, "oracle_config.py")
        shutil.copytree(datasets / "tiny", path / "tiny")
        for part in ("train", "val"):
            self.save(part, self.clean())

    def clean(self):
        return json.loads((self.path / "tiny/annotations.json").read_text())

    def save(self, part, coco, encoding="utf-8"):
        (self.path / f"{part}.json").write_text(json.dumps(coco), encoding)

    def types(self, *words, cwd=None, **env):
        (self.path / "trace.jsonl").unlink(missing_ok=True)
        main = ROOT / "d2dist/__main__.py"
        return Forked(PYTHON, main, *words, env=env, cwd=cwd or self.path).wait()

    def scores(self, folder="out"):
        return json_lines(self.path / folder / "scores.jsonl")[-1]["scores"]

    def is_perfect(self, *names, folder="out"):
        scores = [self.scores(folder)[each] for each in names or ("bbox/AP", "segm/AP")]
        return scores == pytest.approx([100] * len(scores))


@pytest.fixture
def oracle(tmp_path, datasets):
    return Oracle(tmp_path, datasets)
