"""`d2dist run`, on scripts that know nothing of d2dist."""

import json
import re
import shlex
import shutil

import pytest
import torch

from tests import simulated_gpu
from tests.commands import Command
from tests.runs import Run
from tests.script.conftest import Project
from tests.support import PROGRAMS, SIMULATED_GPUS, wait_until

long = pytest.mark.long

OWN_PARSER = """import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--config-file")
    parser.set_defaults(opts=[], resume=False, eval_only=False)"""


@pytest.mark.parametrize(
    ("habits", "ranks", "place"),
    [
        pytest.param("second_loader best", 2, "step 4", marks=pytest.mark.smoke),
        ("own_init own_step old_checkpointer own_saver", 2, "step 4"),
        ("own_init own_checkpointer never_resumes", 1, "evaluation"),
        ("own_init wrapped_loader second_loader copied_loop", 1, "step 4"),
        ("swaps_loader two_stages", 1, "step 4"),
        pytest.param("own_init", 4, "step 1", marks=long),
    ],
)
def test_a_requeued_script_ends_as_an_undisturbed_one(tmp_path, datasets, habits, ranks, place):
    calm, stopped = (Project(tmp_path / name, datasets, habits) for name in ("calm", "stopped"))
    words = f"--num-gpus={ranks}", "DATALOADER.NUM_WORKERS", 2 if ranks == 1 else 0
    calm.run(*words).succeeds()
    stop = {place: (0, "SIGUSR1 and hang" if place == "evaluation" else "SIGUSR1")}
    assert stopped.run(*words, faults=stop, job=7).wait().status == 75
    stopped.script.write_text("raise SystemExit('edited in the queue')")
    stopped.config.write_text("[")
    output = stopped.run(*words, job=7, restart=1).succeeds().output
    stopped.assert_ends_like(calm)
    assert stopped.steps() == list(range(8))
    assert "This script gets" not in output and not list(stopped.folder.glob("previous-*"))
    if "own_checkpointer" in habits:
        assert stopped.checkpoint()["steps"] == 8
    if "own_saver" in habits:
        assert stopped.checkpoints() == ["model_0000005", "model_final"]
        assert stopped.checkpoint("model_0000005")["label"] == "mine"
    if "best" in habits:
        assert (stopped.folder / "last_checkpoint").read_text() == "model_final.pth"
        stopped.d2dist("eval", "out").is_refused("model_best.pth lacks ema_state")


def test_a_resume_passes_over_a_damaged_file_and_takes_a_new_rate(project):
    project.run("SOLVER.MAX_ITER", 6).succeeds()
    (project.folder / "model_final.pth").write_bytes(b"cut short")
    project.run("--resume", "SEED", 2).is_refused("seed was")
    output = project.run("SOLVER.BASE_LR", 0.5, "--resume").succeeds().output
    assert project.steps(latest=True) == [6, 7]
    assert "SOLVER.BASE_LR was 0.05 and is now 0.5" in output
    assert project.metrics()[-2]["lr"] == pytest.approx(0.05)  # a tenth, after its milestone


def test_a_run_of_stocks_goes_on_and_a_fresh_start_keeps_it(project):
    project.start("SOLVER.MAX_ITER", 6, script=project.script).succeeds()
    assert "This script gets" in project.run("--resume").succeeds().output
    assert project.steps(latest=True) == [6, 7]
    config = (project.folder / "config.yaml").read_text()
    project.run("SOLVER.MAX_ITER", 1).succeeds()
    assert config in [path.read_text() for path in project.folder.glob("previous-*/config.yaml")]


def test_the_script_keeps_its_order_of_hooks_and_its_modes(project):
    project.habits = "frozen_dropout"
    words = "--flavour=sweet", "SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 4
    output = project.run("d2dist.step.micro_batch_size=2", *words).succeeds().output
    before_evaluating = project.trace()[:8]
    assert {(step["images"], step["drops"]) for step in before_evaluating} == {(2, False)}
    (scored,) = (line for line in project.metrics() if line["iteration"] == 3)
    average = project.checkpoint("model_0000003")["ema_state"]["level.bias"]
    assert scored["toy/average"] == average.item()
    assert "planned batches, an exact resume, micro-batches" in output
    assert project.recorded("args.flavour") == "sweet"


def test_the_log_says_what_a_script_does_not_get(project):
    project.habits = "own_init own_step wrapped_loader"
    output = project.run("SOLVER.MAX_ITER", 1).succeeds().output
    assert "no speed-ups, since OwnStep has a run_step of its own" in output
    assert "Its batches are not planned" in output
    project.run("d2dist.step.micro_batch_size=2").fails("cannot work, since OwnStep has")


def test_a_loop_of_its_own_gets_the_loader_and_is_told_so(project):
    project.habits = "plain_loop"
    assert "since it has a training loop of its own" in project.run().succeeds().output
    whole = project.trace("batch")
    killed = project.run(faults={"step 3": "SIGTERM"}).wait()
    assert killed.status == -15 and "SEED: 1" in (project.folder / "config.yaml").read_text()
    project.run("--resume").succeeds()
    assert project.trace("batch", latest=True) == whole[3:]
    project.d2dist("eval", "out").is_refused("--eval-only MODEL.WEIGHTS")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["MODEL.TOY.NUM_CLASSES", 1], r"Set (MODEL.TOY.NUM_CLASSES 3)\."),
        (["MODEL.WEIGHTS", "other.pth"], r"with (MODEL.WEIGHTS '')\."),
        (["MODEL.TOY.NUM_CLASSES", 2], r"set (d2dist.checks.skip=\S+)\."),
    ],
)
def test_a_checks_advice_works_as_typed(project, words, advice):
    torch.save({"model": {"other": torch.ones(1)}}, project.cwd / "other.pth")
    typed = shlex.split(re.search(advice, project.run(*words).fails().output)[1])
    assert not project.steps() and not (project.folder / "config.yaml").exists()
    project.run(*words, "SOLVER.MAX_ITER", 1, *typed).succeeds()


def test_a_heads_spare_classes_fail_no_evaluation(project):
    output = project.run("MODEL.TOY.NUM_CLASSES", 80, "SOLVER.MAX_ITER", 1).succeeds().output
    assert "No predictions" in output or "nan" in output
    assert json.loads((project.folder / "scores.jsonl").read_text())["tests"][""]["name"] == "tiny"


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["python", "train_net.py"], "python is no file"),
        (["train_net.py", "d2dist.step.trial", "false"], "Write d2dist.step.trial=VALUE"),
        (["train_net.py", "d2dist.step.trail=false"], "Did you mean d2dist.step.trial?"),
    ],
)
def test_a_wrong_command_line_is_refused(project, words, phrase):
    project.d2dist("run", *words).is_refused(phrase)


@long
def test_it_runs_as_python_would(project):
    (project.cwd / "tools").mkdir()
    (project.cwd / "tools" / "beside.py").write_text("")
    (project.cwd / "tools" / "probe.py").write_text(
        "import os, sys\n"
        "os.environ['DETECTRON2_DATASETS'] = '/set/by/the/script'\n"
        "import beside\n"
        "from detectron2.data import MetadataCatalog\n"
        "print(__name__, __file__, sys.argv, MetadataCatalog.get('coco_2017_val').image_root)\n"
        "sys.exit(3)\n"
    )
    words = "run", "tools/probe.py", "--help", "d2dist.step.trial=false", "--", "a b"
    done = project.d2dist(*words, launch=Command).wait()
    argv = ["tools/probe.py", "--help", "--", "a b"]
    line = f"__main__ {project.cwd}/tools/probe.py {argv} /set/by/the/script/coco/val2017"
    assert (done.status, done.output.splitlines()[-1]) == (3, line)


@long
@pytest.mark.smoke
def test_spawned_ranks_get_the_replacements_and_a_fault_names_its_rank(project):
    failed = project.run("--num-gpus=2", launch=Command, faults={"step 4": (1, "raise")})
    failed.fails("Planning batches", "d2dist: error: rank 1", "Connection reset", "--resume")
    assert project.checkpoints() == ["model_0000002"]


@long
def test_a_preemption_on_two_nodes(cluster, tmp_path, datasets):
    calm, stopped = (Project(tmp_path / name, datasets) for name in ("calm", "stopped"))
    job = stopped.run(launch=cluster.batch("-N2", "-n2"), faults={"step 2": (1, "SIGUSR1")})
    calm.run("--num-gpus=2").succeeds()
    wait_until(lambda: "its job is requeued" in job.output, explain=lambda: job.output)
    cluster.ask("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    assert cluster.final_state(job.id) == "COMPLETED", job.output
    stopped.assert_ends_like(calm)
    assert stopped.steps() == list(range(8))


def test_tasks_do_not_train_alone_in_a_script_without_a_launch(project):
    project.habits = "no_launch"
    torchrun = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    project.run(env=torchrun).fails("This is one of 2 tasks")
    project.script.write_text(
        project.script.read_text().replace("parser = default_argument_parser()", OWN_PARSER)
    )
    stopped = project.run(faults={"step 2": "SIGUSR1"}).wait()
    assert stopped.status == 75 and "This script gets" in stopped.output
    project.run("--resume").succeeds()
    assert project.steps() == list(range(8))


def test_a_lazy_script_keeps_its_rates_and_resumes_exactly(tmp_path, datasets):
    def train(run, *words, **options):
        shutil.copy(PROGRAMS / "lazy_train_net.py", run.cwd)
        flags = "--config-file=config.py", "--num-gpus=2"
        keys = "dataloader.train.num_workers=0", "train.max_iter=12"
        return run.d2dist("run", "lazy_train_net.py", *flags, *words, *keys, **options)

    calm, stopped = (Run(tmp_path / name, datasets=datasets) for name in ("calm", "stopped"))
    train(calm).succeeds()
    assert train(stopped, faults={"step 4": (1, "SIGTERM")}).wait().status == 75
    train(stopped, "--resume").succeeds()
    stopped.assert_ends_like(calm)
    assert stopped.checkpoint()["trainer"]["optimizer"]["param_groups"][0]["initial_lr"] == 0.0125
    output = stopped.d2dist("eval", "out", "--json").succeeds().output
    assert json.loads(output[output.index("[\n {") :])[0]["scores"] == pytest.approx(
        {"toy/score": stopped.scores()[12]}
    )


def test_a_requeue_goes_back_from_a_folder_that_is_named_by_the_time(project):
    stopped = project.run("OUTPUT_DIR", "out", job=7, faults={"step 1": "SIGUSR1"})
    assert stopped.wait().status == 75
    project.script.write_text("raise SystemExit('edited in the queue')")
    project.run("--machine-rank", 0, "OUTPUT_DIR", "later", job=7, restart=1).succeeds()
    assert project.steps() == list(range(8)) and "model_final" in project.checkpoints()
    assert (project.folder / "inference").exists()
    left = [path.name for path in (project.cwd / "later").iterdir() if path.stat().st_size]
    assert {name.partition(".")[0] for name in left} == {"log", "events"}


@pytest.mark.skipif(bool(simulated_gpu.WHY_UNAVAILABLE), reason="Needs the simulated GPU.")
def test_amp_resumes_exactly_where_each_rank_has_a_card(tmp_path, datasets):
    def train(project, *words, **options):
        keys = "MODEL.DEVICE", "cuda", "SOLVER.AMP.ENABLED", True, "DATASETS.TEST", "[]"
        return project.run("--num-gpus=2", *words, *keys, env=SIMULATED_GPUS, **options)

    calm, stopped = (Project(tmp_path / name, datasets) for name in ("calm", "stopped"))
    assert "backend: nccl" in train(calm).succeeds().output
    assert train(stopped, faults={"step 4": (1, "SIGUSR1")}).wait().status == 75
    train(stopped, "--resume").succeeds()
    stopped.assert_ends_like(calm)
    own, other = (run.checkpoint()["trainer"]["_trainer"]["grad_scaler"] for run in (calm, stopped))
    assert own == other and own["scale"] > 1


def test_eval_only_scores_weights_and_leaves_the_run_alone(project):
    project.run().succeeds()
    before = project.files("*.[pyj]*")
    output = project.run("--eval-only", "--resume").succeeds().output
    assert "copypaste: AP," in output and project.files("*.[pyj]*") == before


def test_resume_counts_for_a_script_that_ignores_it(project):
    project.habits = "never_resumes pool"
    project.run("SOLVER.MAX_ITER", 6).succeeds()
    project.run("--resume").succeeds()
    assert project.steps() == list(range(8))


def test_a_step_that_passes_detectron2s_by_cannot_be_split(project):
    project.habits = "outer_step"
    refused = project.run("d2dist.step.micro_batch_size=2")
    refused.fails("only if Trainer.run_step calls", "Trainer.run_step does not call detectron2's")


def test_a_patched_evaluator_stays_the_scripts(project):
    project.habits = "patched_evaluator"
    project.run("SOLVER.MAX_ITER", 1).succeeds()
    assert project.metrics()[-1]["bbox/mine"] == 7


def test_a_default_trainer_is_requeued_without_its_initial_weights(project):
    project.habits, text = "own_init copied_loop", project.script.read_text()
    project.script.write_text(
        text.replace("HABITS = ", "from d2dist import DefaultTrainer\nHABITS = ")
    )
    torch.save({"level.weight": torch.ones(1, 1)}, weights := project.cwd / "start.pth")
    words, how = ("MODEL.WEIGHTS", weights), {"script": project.script, "job": 7}
    how |= {"env": {"HABITS": project.habits}}
    assert project.start(*words, **how, faults={"step 2": "SIGUSR1"}).wait().status == 75
    weights.unlink()
    project.start(*words, **how, restart=1).succeeds()
    assert project.steps() == list(range(8)) and not list(project.folder.glob("previous-*"))
    assert "toy/average" in project.d2dist("eval", "out", "--json").succeeds().output


def test_a_test_set_with_unknown_classes_is_refused_before_the_first_step(project, datasets):
    folder = datasets / "tiny"
    coco = json.loads((folder / "annotations.json").read_text())
    coco["categories"][0]["name"] = "zebra"
    (project.cwd / "other.json").write_text(json.dumps(coco))
    line = f"register_coco_instances('other', {{}}, 'other.json', '{folder}')\nHABITS = "
    project.script.write_text(project.script.read_text().replace("HABITS = ", line))
    words = "DATASETS.TEST", "['other']", "SOLVER.MAX_ITER", 1
    project.run(*words).is_refused("'zebra'", "d2dist.eval.match_classes=false")
    assert not project.steps()
    project.run(*words, "d2dist.eval.match_classes=false").succeeds()
