import os
import re

import pytest
import torch

from d2dist.compat import TORCH
from tests.commands import Command
from tests.support import PYTHON, ROOT, TRAIN_NET, json_lines


@pytest.mark.long
def test_a_stock_mask_rcnn_trains_and_evaluates_across_two_nodes(cluster, run):
    run.use("mask_rcnn_config.py")
    output = run.start(launch=cluster.srun("-N2", "-n2")).succeeds().output
    assert output.count("A rank has 1 CPU for its 2 loader workers") == 1
    left = {each.name for each in run.folder.iterdir()}
    assert {"log.txt", "config.yaml", "metrics.json", "model_final.pth", "last_checkpoint"} <= left
    keys = {key for line in run.metrics() for key in line}
    assert {"bbox/AP", "segm/AP", "useful_share", "total_loss"} <= keys
    log = (run.folder / "log.txt").read_text()
    assert "launcher: slurm, nodes: 2, ranks: 2" in log
    assert "Config: dataloader.train._target_=d2dist.build_train_loader" in log
    (seed,) = re.findall(r"Config: train.seed=(\d+) \(drawn", log)
    assert f"train.seed={seed} " in (run.folder / "log.txt.rank1").read_text()
    assert len(json_lines(run.folder / "scores.jsonl")) == 1


@pytest.mark.long
@pytest.mark.smoke
def test_mask_rcnn_stops_and_resumes_exactly_across_two_nodes(cluster, run):
    def srun(run, faults=None):
        return run.start("--resume", launch=cluster.srun("-N2", "-n2"), faults=faults)

    stopped = srun(run.use("thin_config.py"), {"step 1": (1, "SIGUSR1")})
    assert stopped.fails("Stopping after iteration 1, on SIGUSR1").status == 75
    assert "Starting training from iteration 2" in srun(run).succeeds().output
    srun(uninterrupted := run.beside("uninterrupted")).succeeds()
    run.assert_ends_like(uninterrupted)
    assert "segm/AP" in run.metrics()[-1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "words"),
    [
        pytest.param({"NORM": "FrozenBN"}, [], marks=pytest.mark.smoke),
        ({"MODEL": "retinanet", "NORM": "naiveSyncBN"}, ["d2dist.step.micro_batch_size=1"]),
        pytest.param(
            {"NORM": "FrozenBN"},
            ["train.amp.enabled=true", "train.amp.dtype=bfloat16"],
            marks=pytest.mark.skipif(TORCH < (2, 3), reason="its NMS has no autocast on the CPU"),
        ),
    ],
    ids=["Mask R-CNN", "RetinaNet with SyncBN", "Mask R-CNN in bfloat16"],
)
def test_detectors_train_and_resume_exactly_in_micro_batches(run, env, words):
    def start(run, faults=None):
        usual = (
            "--num-gpus=2",
            "--resume",
            "dataloader.train.total_batch_size=3",
            "optimizer.lr=1e-4",
        )
        return run.start(*usual, *words, env=env, faults=faults)

    stopped = start(run.use("thin_config.py"), {"step 1": (1, "SIGUSR1")})
    stopped.fails("as 2 micro-batches of 1 image", "Stopping after iteration 1")
    assert "train.amp.enabled=False" not in start(run).succeeds().output
    start(uninterrupted := run.beside("uninterrupted")).succeeds()
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "ranks"), [("train.sbatch", 8), ("one_task_per_node.sbatch", 4)]
)
def test_the_documented_sbatch_scripts_run_as_written(cluster, run, script, ranks):
    small = (
        "train.max_iter=1",
        "dataloader.train.total_batch_size=8",
        "dataloader.train.num_workers=0",
    )
    (run.cwd / "tools").symlink_to(ROOT / "tools")  # the scripts are submitted from a clone
    job = run.start(*small, script=ROOT / "examples" / script, launch=cluster.batch(wrap=None))
    assert cluster.final_state(job.id) == "COMPLETED", job.output
    assert sorted(each["rank"] for each in run.trace()) == list(range(ranks))
    assert min(each["slurm_cpus"] for each in run.trace()) > 4 * ranks // 2  # stock's 4 workers


def test_eval_only_evaluates_the_given_weights(run):
    run.start("train.max_iter=2").succeeds()
    output = (
        run.start("--eval-only", f"train.init_checkpoint={run.folder}/model_final.pth")
        .succeeds()
        .output
    )
    assert f"'score': {run.scores()[2]}" in output


def test_the_stock_loader_trains_where_it_is_asked_for(run):
    output = run.start("train.max_iter=2", "d2dist.sampler.group_by=stock").succeeds().output
    assert run.steps() == [0, 1]
    assert run.checkpoint()["d2dist"]["loader"] is None
    assert "left untouched" in output


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["--config-file=absent.py"], ["absent.py does not exist"]),
        (["d2dist.sampler.groupby=shape"], ["Did you mean d2dist.sampler.group_by?"]),
        (["dataloader.test.dataset.names=tinny"], ["'tinny' is not registered", "'tiny'"]),
        (["--num-gpus=2", "dataloader.train.dataset.names=nothing"], ["'nothing' is empty"]),
        (
            ["d2dist.sampler.group_by=length", "d2dist.sampler.length=n"],
            ["length='n' is not a key"],
        ),
        (["d2dist.step.micro_batch_size=4"], ["does not divide", "work: 6, 3, 2, 1"]),
        (
            ["--num-gpus=2", "d2dist.sampler.group_by=stock", "d2dist.step.micro_batch_size=2"],
            ["work: 3, 1."],
        ),
        (["train.amp={enabled:true,dtype:bf16}"], ["Did you mean 'bfloat16'"]),
        (["train.device=cuda"], ["train.device=cpu"]),
        (["train.init_checkpoint=absent.pth"], ["absent.pth does not exist"]),
    ],
)
def test_bad_input_gets_one_short_message(run, words, phrases):
    run.start(*words, env={"CUDA_VISIBLE_DEVICES": ""}).is_refused(*phrases)


@pytest.mark.long
def test_every_task_exits_non_zero_on_bad_input(cluster, run):
    command = run.start("dataloader.train.total_batch_size=3", launch=cluster.srun("-N2", "-n2"))
    command.fails("3 is not divisible by the 2 ranks", "task 0: Exited", "task 1: Exited")
    assert "Traceback" not in command.output


def test_without_detectron2_it_says_how_to_get_it():
    Command(PYTHON, "-S", TRAIN_NET).is_refused("detectron2 is not installed", "conda-forge")


@pytest.mark.long
@pytest.mark.parametrize(
    ("pretend", "phrase"),
    [
        ("sys.version_info = (3, 9, 18)", "needs Python 3.10 or later, but .* is 3.9.18"),
        ("import torch; torch.__version__ = '2.0.1+cu117'", "torch 2.1 or later, .* torch 2.0.1"),
    ],
)
def test_an_older_python_or_torch_gets_one_line(pretend, phrase):
    code = f"import sys; {pretend}; from d2dist.cli import main; sys.exit(main(['train']))"
    (line,) = Command(PYTHON, "-c", code).fails().output.splitlines()
    assert re.match(f"d2dist: error: .*{phrase}", line)


@pytest.mark.long
def test_detectron2_imports_on_a_torch_without_jit_script():
    code = "import torch; vars(torch.jit).pop('script', 0); from d2dist import DefaultTrainer"
    Command(PYTHON, "-c", code).succeeds()


def test_launch_keys_in_the_file_count(run):
    run.config.write_text('d2dist = dict(launch=dict(launcher="slurm"))')
    run.start().is_refused("Start the command with srun")


@pytest.mark.long
def test_the_guard_at_two_ranks_and_two_workers(run):
    run.use("stream_config.py")
    words = "--num-gpus=2", "train.max_iter=6"
    run.start(*words).is_refused("split_by_worker(d2dist.split_by_rank(dataset))")
    assert not run.trace()
    run.start(*words, "dataloader.train.dataset.split=true").succeeds()
    assert len({image for batch in run.global_batches().values() for image, _ in batch}) == 36


@pytest.mark.long
def test_a_yacs_script_of_ones_own_resumes_exactly(run):
    script = run.use("yacs.yaml").cwd / "train_net.py"
    script.write_text(
        "from d2dist import launch\n"
        "from detectron2.data.datasets import register_coco_instances as register\n"
        f"register('tiny', {{}}, '{run.datasets}/tiny/annotations.json', '{run.datasets}/tiny')\n"
        "import d2dist; d2dist.DefaultTrainer.speedups = ['fold_norms']\n"
        "d2dist.DefaultTrainer.micro_batch_size = 1\n"
        + (ROOT / "examples" / "yacs_train_net.py").read_text()
    )

    def train(*flags):
        words = "--num-gpus=2", *flags, "OUTPUT_DIR", run.folder
        return run.start(*words, script=script).succeeds().output

    assert re.search("2 micro-batches of 1 .*: fold_norms.*useful_share", train(), re.S)
    uninterrupted = run.checkpoint()["model"]
    (run.folder / "last_checkpoint").write_text("model_0000001.pth")
    os.remove(run.folder / "model_final.pth")
    assert "Starting training from iteration 2" in train("--resume")
    torch.testing.assert_close(run.checkpoint()["model"], uninterrupted, rtol=0, atol=0)


@pytest.mark.long
def test_a_trials_overrides_and_a_resume_both_repeat_its_run(run):
    def train(run, *words, faults=None):
        words = "--num-gpus=2", "dataloader.train.total_batch_size=4", "train.eval_period=0", *words
        env = {"MODEL": "retinanet", "NORM": "FrozenBN"}
        return run.start(*words, env=env, faults=faults)

    run.use("thin_config.py")
    words = "d2dist.step.trial=true", "d2dist.launch.timeout_s=24"  # which allows it 12 s
    stopped = train(run, *words, faults={"step 2": (1, "SIGUSR1")})
    stopped.fails("Stopping after iteration 2")
    assert "The trial took" not in train(run, "--resume", *words).succeeds().output
    overrides = re.search("repeat its result: (.*)", stopped.output)[1].split()
    train(given := run.beside("given"), *overrides).succeeds()
    run.assert_ends_like(given)
