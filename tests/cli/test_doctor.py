import re

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_train_loader
from omegaconf import DictConfig

from d2dist.run.build import build_run
from d2dist.run.checks.peak_memory import bytes_of_absent_buckets, run_largest_pass
from tests.commands import Command, Forked
from tests.support import PYTHON, ROOT
from tests.training.micro_models import RECORDS, Mapper, segmentor


@pytest.mark.long
def test_a_sound_launch(cluster, tmp_path):
    doctor = [PYTHON, "-m", "d2dist", "doctor", f"train.output_dir={tmp_path}/new"]
    output = cluster.run("srun", "-N2", "-n3", *doctor).succeeds().output
    assert re.search(r"n1 +0-1 +cpu", output)
    for group, ranks in [("all", 3), ("comm.all_gather", 3), ("node", 2)]:
        assert re.search(rf"\n{group} +gloo +{ranks} +[\d.]+ +[\d.]+\n", output), output
    assert "No problems found" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_folder_or_a_version_that_differs_between_nodes(cluster, tmp_path):
    # n2 gets an empty filesystem over the folder, and another version.
    code = "import d2dist.cli as c; import d2dist as d; d.__version__ = '9'; exit(c.main())"
    hide = f'mount -t tmpfs none {tmp_path} && exec "$0" -c "{code}" "$@"'
    words = ["doctor", f"train.output_dir={tmp_path}"]
    odd = ["unshare", "-rm", "bash", "-c", hide, PYTHON, *words]
    command = cluster.run("srun", "-n1", PYTHON, "-m", "d2dist", *words, ":", "-n1", *odd)
    command.fails(f"n2 cannot see {tmp_path}", "9 on n2. Use one environment", "2 problems found")


def test_on_this_machine(tmp_path):
    def doctor(folder):
        words = ["doctor", "--num-gpus=2", f"train.output_dir={folder}"]
        return Forked(PYTHON, ROOT / "d2dist" / "__main__.py", *words)

    assert "devices: cpu on ranks 0-1" in doctor(tmp_path).succeeds().output
    (tmp_path / "file").touch()
    doctor(tmp_path / "file" / "output").fails("1 problem found", "cannot write to")


def test_help_and_version_import_no_torch():
    for flag, phrase in [("--help", "doctor"), ("--version", "d2dist 0.")]:
        assert phrase in Command(PYTHON, "-S", "-m", "d2dist", flag).succeeds().output


def doctor(run, *words):
    return run.d2dist("doctor", "--config-file=config.py", *words, env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_sound_config_for_gpus_passes_on_a_login_node(run, tmp_path):
    torch.save(
        {"model": {"head.0.bias": torch.zeros(550), "head.4.bias": torch.zeros(9)}},
        weights := tmp_path / "w.pth",
    )
    command = doctor(run, "train.device=cuda", f"train.init_checkpoint={weights}").succeeds()
    for phrase in ("fills 1 of", "another shape: head.4.bias", "40 images, 3 classes", "3 batches"):
        assert phrase in command.output
    assert not run.folder.exists()


@pytest.mark.long
def test_every_problem_is_listed_at_once(run):
    run.use("thin_config.py")
    mistakes = [
        "train.init_checkpoint=absent.pth",
        "model.detector.roi_heads.num_classes=2",
        "dataloader.test.dataset.names=tinny",
        "dataloader.train.mapper.image_format=BRG",
        "optimizer.momentun=1",
        "train.ddp.find_unused=true",
        "d2dist.sampler.groupby=shape",
    ]
    phrases = (
        "absent.pth",
        "roi_heads.num_classes=3",
        "'tinny'",
        "train loader",
        "momentun",
        "group_by?",
    )
    doctor(run, *mistakes).fails("7 problems found", *phrases)
    doctor(run, "--network-only", *mistakes[:-1]).succeeds()


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["train.device=gpu"], "gpu"),
        (["train.checkpointer.period=0"], "train.checkpointer.period must be"),
        (["train.max_epochs=1", "model.total=${train.max_iter}", "model.typo=1"], "typo"),
    ],
)
def test_what_train_would_refuse_is_one_problem(run, words, phrase):
    command = doctor(run, *words).fails("1 problem found", phrase, "3 batches mapped")
    assert "Traceback" not in command.output


def small_run(on_pass, **step):
    data = {"dataset": L(lambda: RECORDS)(), "mapper": L(Mapper)(), "total_batch_size": 4}
    average = {"enabled": True, "decay": 0.9}
    loop = {"max_iter": 1, "eval_period": 0, "log_period": 1, "checkpointer": {"period": 1}}
    cfg = {
        "model": L(lambda: segmentor(on_pass=on_pass))(),
        "dataloader": {"train": L(build_detection_train_loader)(**data)},
        "optimizer": L(torch.optim.Adam)(params=L(lambda model: model.parameters())(model=None)),
        "train": {"device": "cpu", "seed": 0, "model_ema": average, **loop},
        "d2dist": {"step": step},
    }
    return build_run(DictConfig(cfg, flags={"allow_objects": True}))


def test_the_largest_pass_runs_beside_all_that_a_training_holds(monkeypatch):
    seen, step = [], torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda own: step(own) or seen.append(len(own.state))
    )
    run = small_run(
        lambda images: seen.append((len(images), images[0].numel())), micro_batch_size=1
    )
    assert run_largest_pass(run) == "the largest pass, of 1 images"
    assert seen == [6, (1, 24 * 36)]  # the state of 6 parameters came first
    assert "average" in vars(run)
    assert bytes_of_absent_buckets(run) == 8 * sum(p.numel() for p in run.model.parameters())


def test_a_pass_that_does_not_fit_is_no_problem_if_a_trial_will_split_it(monkeypatch):
    def fitting_two(images):
        if len(images) > 2:
            raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr("d2dist.training.tuning._is_on_gpu", lambda _: True)
    monkeypatch.setattr("d2dist.training.tuning._FEWEST_STEPS", 1)
    assert "of 2 images. Larger ones do not fit" in run_largest_pass(small_run(fitting_two))
    with pytest.raises(ValueError, match="does not fit on this GPU"):
        run_largest_pass(small_run(fitting_two, trial=False))
