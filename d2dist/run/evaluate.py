"""What each rank does under `--eval-only`, `d2dist eval` and `d2dist predict`.

None of them takes the folder's lock or changes its record, so they can run beside the training.
"""

import argparse
import copy
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger
from omegaconf import DictConfig
from torch import nn

from d2dist import d2compat
from d2dist.checkpoint.resume_point import newest_complete, require_visible
from d2dist.checkpoint.trained import Trained
from d2dist.config import nodes, overrides
from d2dist.config.loading import apply_overrides, load_config, typed_keys
from d2dist.config.preview import Preview, peek
from d2dist.config.train_settings import given_seed
from d2dist.config.unread import require_effects
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, first_few
from d2dist.evaluation.classes import Classes
from d2dist.evaluation.prediction import DRAWN, Picture, Predictor
from d2dist.output_dir import journals
from d2dist.output_dir.filesystem import write_atomically
from d2dist.output_dir.record import NAME as RECORD
from d2dist.output_dir.run_folder import RunFolder
from d2dist.output_dir.scores import add_scores, without_nan
from d2dist.preemption.stopper import Stopper
from d2dist.run import as_trained
from d2dist.run.build import Run, build_run
from d2dist.run.checks.checker import guard_images, run_checks
from d2dist.run.checks.declared import Stage
from d2dist.run.test_sets import build_test_mapper
from d2dist.run.train import check_run

logger = logging.getLogger(__name__)


def preview_for(trained: Trained, config_file: str | None, typed: Sequence[str]) -> Preview:
    """What the launch needs. A machine without a GPU uses its CPU."""
    seen = peek(config_file, typed)
    device = seen.device if seen.device != "auto" else (trained.config or {}).get("train.device")
    has_gpu = torch.cuda.device_count() > 0
    return replace(seen, device="cpu" if device == "cpu" or not has_gpu else "cuda")


def evaluate_only(args: argparse.Namespace, launched_with: Preview) -> Any:
    """The scores under `--eval-only`."""
    stopper = Stopper(launched_with.settings.preemption)
    with stopper, stopper.at_any_moment():
        texts: dict[str, str] = {}
        cfg = load_config(args.config_file, [], texts)
        as_typed = apply_overrides(copy.deepcopy(cfg), args.opts)
        nodes.require_keys(as_typed, "model", "dataloader", "train.device", "train.output_dir")
        weights = _weights_to_evaluate(Run(as_typed), as_typed.train.output_dir, args)
        trained = on_main_rank(lambda: Trained.read(weights))
        as_trained.apply(cfg, texts, trained, args.opts)
        folder = cfg.train.output_dir
        is_local = "://" not in folder
        is_in_a_run = is_local and Path(folder, RECORD).exists()
        run = build_run(cfg, **_apart(trained, args.opts, is_in_a_run))
        require_effects(cfg, typed_keys(args.opts))
        check_run(run, launched_with, stopper, training=False)
        if given_seed(cfg) is None:
            cfg.train.seed = -1  # detectron2 takes no None
        d2compat.default_setup(cfg, args, texts)
        if is_local and comm.is_main_process():
            _save_the_config(Path(folder), d2compat.config_files(cfg))
        run_checks(run, Stage.READY, training=False)
        results = _score(run, trained, _load(run, trained), Path(folder) if is_local else None)
        run.evaluation.forget_predictions()
        return results


def evaluate_checkpoints(
    checkpoints: list[Trained], config_file: str | None, typed: list[str], seen: Preview
) -> list[dict[str, Any]]:
    """`d2dist eval`'s rows, on the main rank."""
    setup_logger(distributed_rank=comm.get_rank())
    rows, evaluations, is_typed = [], [], any(k.endswith("output_dir") for k in typed_keys(typed))
    stopper = Stopper(seen.settings.preemption)
    with stopper, stopper.at_any_moment(), tempfile.TemporaryDirectory() as scratch:
        for trained in checkpoints:
            logger.info(f"Evaluating {trained.path}.")
            with as_trained.config_of(trained, config_file, typed) as cfg:
                if not is_typed:
                    _write_beside(cfg, Path(trained.path), scratch)
                run = _run_of(cfg, typed, seen, **_apart(trained, typed, is_in_a_run=True))
                run_checks(run, Stage.CONFIG, Stage.READY, training=False)
                if not run.evaluation.test_sets:
                    raise ConfigError(
                        "The config has no dataloader.evaluator, so it gives no score."
                    )
                folder = Path(cfg.train.output_dir).absolute()
                model = _load(run, trained, strictly=True)
                subfolder = Path(trained.path).stem * (is_typed and len(checkpoints) > 1)
                scores = _flat(_score(run, trained, model, folder, subfolder))
                row = {"checkpoint": trained.path, "iteration": trained.iteration}
                rows.append({**row, "scores": without_nan(scores)})
                evaluations.append(run.journals)
        for each in filter(None, evaluations) if comm.is_main_process() else ():
            journals.remove(each)  # only now, since a stop would have all checkpoints scored again
    return rows


def predict(
    trained: Trained, args: argparse.Namespace, pictures: list[Picture], seen: Preview
) -> tuple[int, list[str]]:
    """Write predictions.json. Returns the number of detections, and what could not be read."""
    with as_trained.config_of(trained, args.config_file, args.opts) as cfg:
        run = _run_of(cfg, args.opts, seen, scored_weights=trained.path)
        guard_images(run)
        model = _load(run, trained, strictly=True)
        drawn = args.output / DRAWN if args.draw else None
        mapper, workers = build_test_mapper(cfg)
        classes = run.trained_classes or {"things": [], "stuff": [], "ids": []}
        predictor = Predictor(model, mapper, workers, classes, args.threshold, drawn)
        with world.evaluating():
            results, problems = predictor.run(pictures)
    on_main_rank(
        lambda: write_atomically(args.output / "predictions.json", json.dumps(results).encode())
    )
    return len(results), problems


def _run_of(cfg: DictConfig, typed: Sequence[str], seen: Preview, **facts: Any) -> Run:
    nodes.require_keys(cfg, "model", "dataloader", "train.device")
    if seen.device == "cpu":
        overrides.move_to_cpu(cfg)
    run = build_run(cfg, **facts)
    require_effects(cfg, typed_keys(typed))
    return run


def _apart(trained: Trained, typed: Sequence[str], is_in_a_run: bool) -> dict[str, Any]:
    """The facts of a `Run` whose files stay apart from the training's."""
    folder = f"inference/{Path(trained.path).stem}" if is_in_a_run else "inference"
    owner = journals.name_for(trained.path, *typed)
    return {"inference_folder": folder, "journal_owner": owner, "scored_weights": trained.path}


def _write_beside(cfg: DictConfig, checkpoint: Path, scratch: str) -> None:
    folder = str(checkpoint.parent)
    if not os.access(folder, os.W_OK):
        logger.warning(f"{folder} is read-only. To keep the predictions, give a train.output_dir.")
        folder = scratch
    overrides.redirect_output(cfg, folder, f"{folder}/inference/{checkpoint.stem}")


def _load(run: Run, trained: Trained, *, strictly: bool = False) -> nn.Module:
    """The model with the weights to score, on its device."""
    path, keys = trained.path, run.model_settings.average
    run.trained_classes = trained.classes or _classes_that_fit(run)
    if strictly and (fit := run.loaded_weights) and fit.unfilled:
        raise ConfigError(
            f"{path} has no weights that fit {first_few(fit.unfilled)}. Give the config and the "
            f"overrides that it was trained with."
        )
    run_checks(run, Stage.WEIGHTS, training=False)
    average = run.average if keys and keys.use_for_eval_only else None
    model = average.model if average and average.was_loaded else run.model
    return model.to(run.model_settings.device)


def _classes_that_fit(run: Run) -> Classes | None:
    """The config's training set may be a recipe's default, and not what the weights have learnt."""
    classes = run.trained_classes
    sizes = {getattr(module, "num_classes", None) for module in run.model.modules()}
    sizes = {each for each in sizes if type(each) is int}
    return classes if classes and (not sizes or len(classes["things"]) in sizes) else None


def _score(
    run: Run, trained: Trained, model: nn.Module, folder: Path | None, subfolder: str = ""
) -> Any:
    with world.evaluating():
        results = run.evaluation.score(model, subfolder)
    if folder and comm.is_main_process() and run.evaluation.test_sets:
        folder.mkdir(parents=True, exist_ok=True)
        add_scores(folder, _flat(results), trained.iteration, trained.path)
    return results


def _flat(results: Any) -> dict[str, float]:
    return {name: float(value) for name, value in flatten_results_dict(results or {}).items()}


def _save_the_config(folder: Path, files: dict[str, bytes]) -> None:
    """Under the first name that no other config has."""
    for prefix in itertools.chain(["", "eval_"], map("eval_{}_".format, itertools.count(2))):
        path = folder / f"{prefix}config.yaml"
        if not path.exists() or (prefix and path.read_bytes() == files.get("config.yaml")):
            for name, contents in files.items():
                write_atomically(folder / f"{prefix}{name}", contents)
            return


def _weights_to_evaluate(run: Run, folder: str, args: argparse.Namespace) -> str:
    initial = run.model_settings.init_checkpoint
    is_named = initial and any(each.startswith("train.init_checkpoint=") for each in args.opts)
    if args.resume and not is_named:
        if point := on_main_rank(lambda: newest_complete(RunFolder(folder))):
            require_visible(point)
            logger.info(f"Evaluating the newest checkpoint, {point.path}.")
            return str(point.path)
        raise ConfigError(
            f"{folder} holds no checkpoint to evaluate. Correct train.output_dir, or leave out "
            f"--resume to evaluate train.init_checkpoint."
        )
    if not initial:
        logger.warning(
            "No weights are loaded. Add --resume to evaluate the newest checkpoint, or give "
            "train.init_checkpoint=FILE."
        )
    return run.initial_weights(may_have_moved=False)
