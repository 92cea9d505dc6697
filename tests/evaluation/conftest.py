import json
import shutil

import pytest

from tests.runs import Run
from tests.support import json_lines


class Oracle(Run):
    """A run of oracle_config.py, and 40 images that are both its train and test set."""

    def __init__(self, path, datasets):
        super().__init__(path, "oracle_config.py")
        shutil.copytree(datasets / "tiny", path / "tiny")
        for part in ("train", "val"):
            self.save(part, self.clean())

    def clean(self):
        return json.loads((self.cwd / "tiny/annotations.json").read_text())

    def save(self, part, coco, encoding="utf-8"):
        (self.cwd / f"{part}.json").write_text(json.dumps(coco), encoding)

    def last_scores(self, folder="out"):
        return json_lines(self.cwd / folder / "scores.jsonl")[-1]["scores"]

    def is_perfect(self, *names, folder="out"):
        scores = [self.last_scores(folder)[each] for each in names or ("bbox/AP", "segm/AP")]
        return scores == pytest.approx([100] * len(scores))


@pytest.fixture
def oracle(tmp_path, datasets):
    return Oracle(tmp_path, datasets)
