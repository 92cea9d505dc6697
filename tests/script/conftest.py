import shutil

import pytest

from tests.runs import Run
from tests.support import PROGRAMS


class Project(Run):
    """A yacs project's folder, with habits_train_net.py as its train_net.py."""

    def __init__(self, cwd, datasets, habits=""):
        super().__init__(cwd, "habits.yaml", datasets=datasets)
        self.script, self.habits = cwd / "train_net.py", habits
        shutil.copy(PROGRAMS / "habits_train_net.py", self.script)
        shutil.copy(PROGRAMS / "habits_base.yaml", cwd)

    def d2dist(self, *words, env=None, **options):
        return super().d2dist(*words, env={"HABITS": self.habits, **(env or {})}, **options)

    def run(self, *words, **options):
        return self.d2dist("run", "train_net.py", "--config-file=config.yaml", *words, **options)

    def scores(self):
        return {line["iteration"]: line.get("toy/average") for line in self.metrics()[-1:]}


@pytest.fixture
def project(tmp_path, datasets):
    return Project(tmp_path / "project", datasets)
