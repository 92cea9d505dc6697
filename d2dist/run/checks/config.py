"""The checks that need nothing to be built."""

from omegaconf import OmegaConf

from d2dist.config import nodes, train_settings, unread
from d2dist.hooks.wandb_writer import require_wandb
from d2dist.run import config_hooks, train_loader
from d2dist.run.build import Run


def settings(run: Run) -> None:
    run.require("settings")


def model_keys(run: Run) -> None:
    run.require("model_settings")


def unread_keys(run: Run) -> None:
    unread.warn_of_unread_train_keys(run.cfg)


def training_set(run: Run) -> None:
    run.require_datasets("train")


def validation_set(run: Run) -> None:
    run.require_datasets("val_loss")


def test_sets(run: Run) -> None:
    run.require_datasets("test")
    run.require("evaluation")


def training_keys(run: Run) -> None:
    nodes.require_keys(run.cfg, "train.device", "optimizer", "lr_multiplier")
    for name in ("hooks", "writers"):
        config_hooks.calls_in(run.cfg, name)


def wandb(run: Run) -> None:
    if run.loop.wandb and "kwargs" not in (known := nodes.parameters_of(require_wandb().init)):
        given = OmegaConf.select(run.cfg, "train.wandb.params") or ()
        train_settings.require_known("train.wandb.params", given, known)


def batch_size(run: Run) -> None:
    train_loader.check_batch_size(run.loader_node, run.settings.step.size)
