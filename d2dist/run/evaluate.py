"""What each rank does under `--eval-only`, `d2dist eval` and `d2dist predict`.

None of them takes the folder's lock or changes its record, so they can run beside the training.
"""

import argparse
import contextlib
import copy
import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger
from omegaconf import DictConfig
from torch import nn

from d2dist import d2compat
from d2dist.checkpoint.resume_point import newest_complete, require_visible
from d2dist.checkpoint.trained import Trained, kept_open
from d2dist.config import nodes, overrides
from d2dist.config.loading import apply_overrides, load_config, typed_keys
from d2dist.config.preview import Preview, peek
from d2dist.config.train_settings import given_seed
from d2dist.config.unread import require_effects
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, first_few
from d2dist.evaluation.classes import UNNAMED, Classes, classes_of
from d2dist.evaluation.identity import digest_of
from d2dist.evaluation.image_files import Pictures
from d2dist.evaluation.prediction import Predictor
from d2dist.evaluation.scoring import Results
from d2dist.output_dir import journals
from d2dist.output_dir.filesystem import write_atomically
from d2dist.output_dir.record import NAME as RECORD
from d2dist.output_dir.results import Destination, why_unwritable
from d2dist.output_dir.run_folder import RunFolder
from d2dist.output_dir.scores import Scored, add_scores, without_nan
from d2dist.preemption.stopper import Stopper
from d2dist.run import as_trained
from d2dist.run.build import Run, build_run
from d2dist.run.checks.checker import guard_images, run_checks
from d2dist.run.checks.classes import heads_of
from d2dist.run.checks.declared import Stage
from d2dist.run.test_sets import UNCHOSEN, build_test_mapper, use_a_coco_file
from d2dist.run.train import check_run
from d2dist.user_code import Code

logger = logging.getLogger(__name__)


def preview_for(trained: Trained, config_file: str | None, typed: Sequence[str]) -> Preview:
    """What the launch needs. A machine without a GPU uses its CPU."""
    seen = peek(config_file, typed)
    values = (trained.config or {}) | dict(word.split("=", 1) for word in typed)
    device = seen.device if seen.device != "auto" else values.get("train.device")
    device = device or values.get("MODEL.DEVICE")
    has_gpu = torch.cuda.device_count() > 0
    return replace(seen, device="cpu" if device == "cpu" or not has_gpu else "cuda")


def evaluate_only(args: argparse.Namespace, launched_with: Preview) -> Any:
    """The scores under `--eval-only`."""
    stopper, code = Stopper(launched_with.settings.preemption), Code()
    with stopper, stopper.at_any_moment(), contextlib.ExitStack() as stack:
        cfg = load_config(args.config_file, [], code.config_texts)
        as_typed = apply_overrides(copy.deepcopy(cfg), args.opts)
        nodes.require_keys(as_typed, "model", "dataloader", "train.device", "train.output_dir")
        path = _weights_to_evaluate(Run(as_typed), as_typed.train.output_dir, args)
        file = stack.enter_context(kept_open(path))
        trained = replace(on_main_rank(lambda: Trained.read(path, file)), file=file)
        as_trained.apply(cfg, code.config_texts, trained, args.opts)
        folder = None if "://" in cfg.train.output_dir else Path(cfg.train.output_dir)
        run = build_run(cfg, code=code, trained=trained)
        require_effects(cfg, typed_keys(args.opts))
        check_run(run, launched_with, stopper, training=False)
        if given_seed(cfg) is None:
            cfg.train.seed = -1  # detectron2 takes no None
        if folder:
            _require_writable(folder)
            on_main_rank(lambda: _save_the_config(folder, d2compat.config_files(cfg)))
        d2compat.default_setup(cfg, args, code.config_texts)
        run_checks(run, Stage.READY, training=False)
        # Outside a run's folder, the evaluators' files go where stock's do.
        is_in_a_run = folder and (folder / RECORD).exists()
        where = Destination(folder, Path(path).stem) if folder and is_in_a_run else None
        results = _score(run, trained, folder, where, fits_wholly=False)
        journals.remove(*results.journals)
        return dict(results)


def evaluate_checkpoints(
    checkpoints: list[Trained],
    args: argparse.Namespace,
    seen: Preview,
    hand_over: Callable[[Trained, Results], None],
) -> None:
    """Score each checkpoint for `d2dist eval`. The main rank hands each result over at once."""
    setup_logger(distributed_rank=comm.get_rank())
    keys = typed_keys(args.opts)
    stopper = Stopper(seen.settings.preemption)
    with stopper, stopper.at_any_moment(), tempfile.TemporaryDirectory() as scratch:
        for trained in checkpoints:
            logger.info(f"Evaluating {trained.path}.")
            with as_trained.config_of(trained, args.config_file, args.opts) as (cfg, code):
                if args.data:
                    use_a_coco_file(cfg, *args.data)
                folder = folder_for(
                    trained, cfg.train.output_dir if "train.output_dir" in keys else None
                )
                _redirect(cfg, folder or Path(scratch), keys, trained if args.words[1:] else None)
                facts = {"code": code, "trained": trained, "keeps_predictions": bool(folder)}
                run = _run_of(cfg, args.opts, seen, **facts)
                run_checks(run, Stage.CONFIG, Stage.READY, training=False)
                where = Destination(folder or Path(scratch), Path(trained.path).stem)
                results = _score(
                    run, trained, folder, where, fits_wholly=True, is_foreign=bool(args.data)
                )
                on_main_rank(partial(hand_over, trained, results))
            del cfg, run, results  # or two models would be in memory at once


def predict(
    trained: Trained, args: argparse.Namespace, pictures: Pictures, seen: Preview
) -> tuple[dict[str, int], list[str]]:
    """Write the outputs. Returns the length of each JSON list, and what could not be read."""
    with as_trained.config_of(trained, args.config_file, args.opts) as (cfg, _):
        run = _run_of(cfg, args.opts, seen, trained=trained)
        guard_images(run)
        model = _load(run, trained, fits_wholly=True)
        mapper, workers = build_test_mapper(cfg)
        classes = trained.classes or _classes_that_fit(run, may_be_spare=False) or UNNAMED
        options = args.threshold, args.output, args.draw
        with world.evaluating():
            return Predictor(model, mapper, workers, classes, *options).run(pictures)


def _run_of(cfg: DictConfig, typed: Sequence[str], seen: Preview, **facts: Any) -> Run:
    nodes.require_keys(cfg, "model", "dataloader", "train.device")
    if seen.device == "cpu":
        overrides.move_to_cpu(cfg)
    run = build_run(cfg, **facts)
    require_effects(cfg, typed_keys(typed))
    return run


def folder_for(trained: Trained, typed: str | None) -> Path | None:
    """The typed folder, or else the checkpoint's. None if that one cannot keep the results."""
    if typed:
        _require_writable(Path(typed))
        return Path(typed).absolute()
    folder = Path(trained.path).parent
    if why := on_main_rank(lambda: why_unwritable(folder)):
        logger.warning(f"{folder} keeps no results: {why}. To keep them, give a train.output_dir.")
    return None if why else folder


def _redirect(
    cfg: DictConfig, folder: Path, typed: list[str], among_others: Trained | None
) -> None:
    """Forget the evaluators' own folders, unless they are typed. Checkpoints do not share one."""
    cfg.train.output_dir = str(folder)
    for key, node in list(nodes.walk(cfg.dataloader.get("evaluator"), "dataloader.evaluator")):
        if not (isinstance(node, DictConfig) and node.get("output_dir")):
            continue
        if f"{key}.output_dir" not in typed:
            node.output_dir = UNCHOSEN
        elif among_others:
            name = f"{Path(among_others.path).stem}-{digest_of(among_others.path)[:8]}"
            node.output_dir = f"{node.output_dir}/{name}"


def _require_writable(folder: Path) -> None:
    if why := on_main_rank(lambda: why_unwritable(folder)):
        raise ConfigError(f"Cannot write to {folder}: {why}. Give another train.output_dir.")


def _load(run: Run, trained: Trained, *, fits_wholly: bool) -> nn.Module:
    """The model with the weights to score, on its device. At least some of them must fit."""
    keys = run.model_settings.average
    if (fit := run.loaded_weights) and fit.unfilled:
        problem = f"{trained.path} has no weights that fit {first_few(fit.unfilled)}"
        if fits_wholly or not fit.filled:
            raise ConfigError(
                f"{problem}. Give the config and the overrides that it was trained with."
            )
        logger.warning(f"{problem}, which stay as the model was built.")
    run_checks(run, Stage.WEIGHTS, training=False)
    average = run.average if keys and keys.use_for_eval_only else None
    model = average.model if average and average.was_loaded else run.model
    return model.to(run.model_settings.device)


def _classes_that_fit(run: Run, *, may_be_spare: bool) -> Classes | None:
    """The config's training set may be a recipe's default, and not what the weights have learnt.

    Args:
        may_be_spare: take them for a larger head too, as after a fine-tuning that kept COCO's,
            unless a test set has as many classes as that head.
    """
    classes, sizes = run.trained_classes, set(heads_of(run.model).values())
    if not classes or not sizes or (count := len(classes["things"])) in sizes:
        return classes
    if not (may_be_spare and 0 < count < min(sizes)):
        return None
    if any(len(classes_of(name)["things"]) in sizes for name in run.datasets("test")):
        return None
    logger.warning(
        f"The weights name no classes. Their first {count} are taken for those of the config's "
        f"training set, and the others are left out of the scores."
    )
    return classes


def _score(
    run: Run,
    trained: Trained,
    folder: Path | None,
    where: Destination | None,
    *,
    fits_wholly: bool,
    is_foreign: bool = False,
) -> Results:
    """A set that `is_foreign` is not the config's own, so its classes' numbers say nothing."""
    if not run.evaluation.test_sets:
        raise ConfigError("The config has no dataloader.evaluator, so it gives no score.")
    run.trained_classes = trained.classes or _classes_that_fit(run, may_be_spare=True)
    if not run.trained_classes and heads_of(run.model) and run.settings.eval.match_classes:
        if is_foreign:
            raise ConfigError(
                f"{trained.path} names no classes, and the config's training set is not at hand or "
                f"does not fit its head. So --data cannot be matched by name. Make that set "
                f"readable, or set d2dist.eval.match_classes=false if the file lists the model's "
                f"classes in the model's order."
            )
        logger.warning("The weights name no classes, so those count by their numbers in each set.")
    model = _load(run, trained, fits_wholly=fits_wholly)
    with world.evaluating():
        results = run.evaluation.score(model, where=where)
    keep_scores(trained, folder, results)
    return results


def keep_scores(trained: Trained, folder: Path | None, results: Results) -> None:
    """Note them in `folder`, and in the folder of the weights' own run."""
    home = Path(trained.path).resolve().parent if trained.command else None
    scored = Scored(
        without_nan(results.flat), trained.iteration, results.tests, results.weights, trained.path
    )
    for place in {folder and folder.resolve(), home} - {None} if comm.is_main_process() else ():
        if place and not why_unwritable(place):
            is_its_own = place == (home or Path(trained.path).resolve().parent)
            add_scores(place, replace(scored, is_of_this_run=is_its_own))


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
    is_named = initial and any(word.startswith("train.init_checkpoint=") for word in args.opts)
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
        raise ConfigError(
            "No weights are named, so the score would be that of random ones. Add --resume to "
            "evaluate the newest checkpoint, or give train.init_checkpoint=FILE."
        )
    return run.initial_weights(may_have_moved=False)
