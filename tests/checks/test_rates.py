import re
import shlex
import shutil

import pytest

from tests.support import PROGRAMS


def move_into(run, folder, script):
    (configs := run.cwd / folder / "configs").mkdir(parents=True)
    run.config = run.config.rename(configs / "r50.py")
    shutil.copy(script, configs.parent / "train_net.py")


def test_a_project_with_its_own_rates_is_sent_to_its_script(run):
    move_into(run, "projects/dino", PROGRAMS / "lazy_train_net.py")
    refused = run.start("train.max_iter=2").is_refused("d2dist.checks.skip=[rates]")
    run.d2dist(*shlex.split(re.search("`d2dist (run .*)`", refused.output)[1])).succeeds()
    assert run.checkpoint()["trainer"]["optimizer"]["param_groups"][0]["initial_lr"] == 0.0125


@pytest.mark.parametrize(
    ("folder", "script"),
    [("projects/dino", "../released/lazy_train_net.py"), ("projects/detr", "lazy_train_net.py")],
)
def test_another_project_is_not(run, folder, script):
    move_into(run, folder, PROGRAMS / script)
    run.start("train.max_iter=1", "dataloader.evaluator=null").succeeds()
