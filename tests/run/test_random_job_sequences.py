"""Random sequences of what happens around a run, in one folder."""

import math
import random

import pytest
import torch

from tests.support import json_lines

USERS_FILES = "teacher_final.pth", "model_0000099.pth", ".notes.partial"


class JobSequence:
    """Submits, requeues and edits at random, and checks the folder after each command."""

    def __init__(self, run, seed):
        self.run, self.rng = run, random.Random(seed)
        self.label, self.length, self.jobs, self.queued = 1, 8, 0, []
        self.may_mix, self.scores, self.set_aside = set(), {}, {}
        run.folder.mkdir()
        for name in USERS_FILES:
            (run.folder / name).write_text(name)

    def edit(self):
        self.label += 1
        self.run.edit(f"model.label = {self.label}")

    def start(self):
        self.submit([])

    def two_stages(self):
        self.submit([], [f"model.label={100 + self.jobs}", "train.max_iter=6"])

    def extend(self):
        if (self.run.folder / "last_checkpoint").exists():
            self.length += 3
            self.may_mix.add(self.run.record()["began"])
            self.submit(["--resume", f"train.max_iter={self.length}"])

    def requeue(self):
        if self.queued:
            job, restart, script = self.queued.pop(self.rng.randrange(len(self.queued)))
            self.run_script(job, restart + 1, script)

    def submit(self, *script):
        self.jobs += 1
        self.run_script(self.jobs, 0, [{"words": words, "labels": set()} for words in script])

    def run_script(self, job, restart, script):
        for command in script:
            action, step = self.rng.choice([None, "SIGUSR1", "SIGKILL"]), self.rng.randrange(1, 8)
            options = {"faults": {f"step {step}": action}, "env": {"DRIFT": self.rng.random()}}
            before = self.run_now(), self.run.files("[!.]*")
            ended = self.run.start(*command["words"], job=job, restart=restart, **options).wait()
            command["labels"] |= {each["label"] for each in self.run.trace(latest=True)}
            assert len(command["labels"]) <= 1, ended.output
            steps = self.run.steps(latest=True)
            assert not (command.get("has_finished") and steps), ended.output
            self.check(*before, is_cut_short="Stopping on" in ended.output)
            if ended.status == 1:  # the folder has gone to another job meanwhile
                assert restart, ended.output
                assert "d2dist: error" in ended.output
                assert not steps
                return
            if ended.status:
                self.queued.append((job, restart, script))
                return
            assert command["labels"] or "--resume" in command["words"] or restart
            command["has_finished"] = True

    def run_now(self):
        return (self.run.folder / "d2dist_run.json").exists() and self.run.record()["began"]

    def check(self, run_before, files_before, is_cut_short):
        run, files = self.run, self.run.files()
        assert all(files[name] == name.encode() for name in USERS_FILES)
        assert self.set_aside.items() <= files.items()
        self.set_aside = run.files("previous-*/*")
        if run_before != self.run_now() and "metrics.json" in files_before:
            lost = {name for name, data in files_before.items() if data not in files.values()}
            assert lost <= {"log.txt"}
        events = run.trace(None, latest=True)
        for each in (each for each in events[: -1 if is_cut_short else None] if "score" in each):
            self.scores[each["run"]] = max(each["score"], self.scores.get(each["run"], -1))
        for path in run.folder.glob("**/d2dist_run.json"):
            record = run.record(path.parent)
            for name in record["checkpoints"] * (record["began"] not in self.may_mix):
                assert len(run.labels(path.parent / name)) == 1
            for name in ["model_best.pth", "stock_best.pth"] * (record["began"] in self.scores):
                weight = torch.load(path.parent / name)["model"]["weight"].item()
                assert math.sin(1000 * weight) == self.scores[record["began"]], name
            iterations = [each["iteration"] for each in json_lines(path.parent / "metrics.json")]
            assert iterations == sorted(set(iterations))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
)
@pytest.mark.long
def test_nothing_is_lost_or_mixed_and_the_best_weights_stay_the_best(scalar, seed):
    jobs = JobSequence(scalar, seed)
    jobs.two_stages()
    for _ in range(12):
        usual = [jobs.start, jobs.two_stages, jobs.extend, jobs.edit, jobs.edit]
        jobs.rng.choice([*usual, *[jobs.requeue] * 5 * bool(jobs.queued)])()
    assert jobs.scores
