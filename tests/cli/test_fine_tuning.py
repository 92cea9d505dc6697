"""docs/fine-tuning.md, as typed."""

import json
import re
import shutil

import pytest
import torch

from tests.support import PYTHON, ROOT, Command, json_lines, wait_until

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text()
DOCTOR, SUBMIT, STATUS, PREDICT = re.findall(r"```bash\n(.*?)\n```", PAGE, re.S)
SHORTER = "\nmodel.num_classes = 3\ntrain.update(max_epochs=6, eval_period=15, log_period=5)\n"


def test_the_page_shows_the_example():
    assert f"```python\n{(ROOT / 'examples' / 'fine_tune.py').read_text()}```" in PAGE


class User:
    def __init__(self, folder, datasets):
        self.folder, self.output = folder, folder / "output" / "fine_tune"
        shutil.copytree(datasets / "tiny", folder / "data" / "images")
        for part in ("train", "val"):
            shutil.copy(datasets / "tiny" / "annotations.json", folder / "data" / f"{part}.json")
        for name in ("fine_tune.py", "fine_tune_cpu.py"):
            shutil.copy(ROOT / "examples" / name, folder)
        with (folder / "fine_tune_cpu.py").open("a") as config:
            config.write(SHORTER)

    def types(self, line, start=Command):
        line = line.replace("fine_tune.py", "fine_tune_cpu.py")
        line = re.sub(r"\bd2dist (?=[a-z]+ )", f"{PYTHON} -m d2dist ", line)
        return start("bash", "-c", line, cwd=self.folder).succeeds().output

    def status(self, cluster):
        return json.loads(self.types("d2dist status output/fine_tune --json", cluster.run))

    def results(self):
        files = [
            torch.load(self.output / f"model_{name}.pth")["model"] for name in ("final", "best")
        ]
        lines = json_lines(self.output / "metrics.json")
        return files, [[each["bbox/AP"], each["val_loss"]] for each in lines if "bbox/AP" in each]


@pytest.mark.long
def test_its_commands(cluster, tmp_path, datasets):
    user = User(tmp_path, datasets)
    assert "No problems found" in user.types(DOCTOR)
    assert not user.output.exists()
    job = user.types(SUBMIT, cluster.run).split()[-1]
    assert cluster.final_state(job) == "COMPLETED", (tmp_path / f"slurm-{job}.out").read_text()
    assert f"finished (job {job}): 60 of 60 steps, epoch 6.0" in user.types(STATUS)
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
    best = user.status(cluster)["scores"]["bbox/AP"]["best"]
    assert f"{best:.4g}" in user.types(PREDICT.replace("\n", " && "))
    assert json_lines(user.output / "scores.jsonl")[-1]["scores"]["bbox/AP"] == best
    assert (tmp_path / "predictions" / "predictions.json").exists()
    assert len(list((tmp_path / "predictions" / "drawn").iterdir())) == 40
    assert list(torch.load(tmp_path / "detector.pth")) == ["model"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_that_is_preempted_twice_ends_as_one_that_is_not(cluster, tmp_path, datasets):
    calm, troubled = (User(tmp_path / name, datasets) for name in ("calm", "troubled"))
    assert cluster.final_state(calm.types(SUBMIT, cluster.run).split()[-1]) == "COMPLETED"
    job, record = troubled.types(SUBMIT, cluster.run).split()[-1], "d2dist_attempts.jsonl"
    for attempt in (1, 2):
        wait_until(lambda n=attempt: len(json_lines(troubled.output / record)) == n)
        cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_until(lambda: troubled.status(cluster)["state"] == "queued")
    assert cluster.final_state(job, 400) == "COMPLETED"
    attempts = troubled.status(cluster)["attempts"]
    assert [each["state"] for each in attempts[:3]] == ["stopped", "stopped", "finished"]
    torch.testing.assert_close(troubled.results(), calm.results(), rtol=0, atol=0)
