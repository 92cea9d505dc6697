"""`d2dist eval` and `d2dist predict` for a script's run."""

import argparse
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from detectron2 import engine
from detectron2.data import DatasetMapper
from detectron2.utils import comm

from d2dist import d2compat, rng
from d2dist.checkpoint.trained import Trained, average_in
from d2dist.checkpoint.untrusted import reading_safely
from d2dist.checkpoint.weights import load_weights
from d2dist.compat import patched
from d2dist.config.changes import Values, differences
from d2dist.config.preview import Preview
from d2dist.config.roles import OUTPUT_DIRS
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, first_few
from d2dist.evaluation.classes import UNNAMED
from d2dist.evaluation.identity import digest_of
from d2dist.evaluation.image_files import Pictures
from d2dist.evaluation.prediction import Predictor
from d2dist.evaluation.scoring import Results
from d2dist.output_dir.results import Destination
from d2dist.preemption.stopper import Stopper
from d2dist.run.evaluate import folder_for, keep_scores
from d2dist.run.test_sets import register_a_coco_file
from d2dist.script import saving
from d2dist.script.checked import load_test_data
from d2dist.script.configs import Config, Yacs
from d2dist.script.loading import as_stock_with_types, own_entries
from d2dist.script.parts import Parts
from d2dist.script.rerun import with_its_trainer
from d2dist.script.scoring import score
from d2dist.training.ddp import bare

logger = logging.getLogger(__name__)


def evaluate_checkpoints(
    checkpoints: list[Trained],
    args: argparse.Namespace,
    seen: Preview,
    hand_over: Callable[[Trained, Results], None],
) -> None:
    """Score the checkpoints of one command, by the functions of the script's `EvalHook`s."""
    named = [word.partition("=") for word in args.opts]
    typed = next((os.path.abspath(path) for key, _, path in named if key in OUTPUT_DIRS), None)

    def work(parts: Parts, config: Config, trainer: Any) -> None:
        if args.data:
            config.use_test_set(trainer, *register_a_coco_file(*args.data))
        changes = differences(checkpoints[0].config, parts.values, [key for key, _, _ in named])
        changed = {change.key: change.new for change in changes if change.role.decides_a_result}
        for trained in checkpoints:
            logger.info(f"Evaluating {trained.path}.")
            folder = folder_for(trained, typed)
            results = _score(parts, config, trainer, trained, changed, folder)
            keep_scores(trained, folder, results)
            on_main_rank(partial(hand_over, trained, results))

    stopper = Stopper(seen.settings.preemption)
    with stopper, stopper.at_any_moment():
        with_its_trainer(checkpoints[0], args.opts, seen, work)


def predict(trained: Trained, args: argparse.Namespace, pictures: Pictures, seen: Preview) -> Any:
    """Returns what `Predictor.run` does."""

    def work(parts: Parts, config: Config, trainer: Any) -> Any:
        (checkpointer, entries), model = _load(parts, trainer, trained), bare(trainer.model)
        if "ema_state" in entries & checkpointer.checkpointables.keys():  # as `export` does
            state = checkpointer.checkpointables["ema_state"]
            model.load_state_dict(average_in(state.state_dict(), model.state_dict()), strict=False)
        with patched(parts, read_datasets=lambda *_, **__: [{}]):  # the set need not be at hand
            mapper = load_test_data(parts, config, trainer, config.datasets("test") or [""]).mapper
        if mapper is None and not isinstance(config, Yacs):
            raise ConfigError("The config has no dataloader.test.mapper to prepare images with.")
        workers: Any = parts.values.get("DATALOADER.NUM_WORKERS", 0)
        workers = parts.values.get("dataloader.test.num_workers", workers)
        mapper = mapper or DatasetMapper(config.cfg, False)
        options = trained.classes or UNNAMED, args.threshold, args.output, args.draw
        with world.evaluating():
            return Predictor(model, mapper, workers, *options).run(pictures)

    return with_its_trainer(trained, args.opts, seen, work)


def _score(
    parts: Parts,
    config: Config,
    trainer: Any,
    trained: Trained,
    changed: Values,
    folder: Path | None,
) -> Results:
    (checkpointer, entries), results = _load(parts, trainer, trained), Results()
    lacking = [key for key in own_entries(checkpointer) if key not in entries]
    if lacking and not parts.settings.resume.allow_changes:
        raise ConfigError(
            f"{trained.path} lacks {first_few(lacking)}, which the script saves and may score "
            f"with. Give another checkpoint, or set d2dist.resume.allow_changes=true."
        )
    hooks = [hook for hook in d2compat.hooks_of(trainer) if isinstance(hook, engine.EvalHook)]
    with tempfile.TemporaryDirectory() as scratch, world.evaluating():
        config.redirect_output(scratch)
        for evaluate in map(d2compat.evaluation_of, hooks):
            with rng.preserved():
                results.add(score(parts, evaluate, checkpointer.model, changed))
        if folder and comm.is_main_process():
            _keep_files(Path(scratch), Destination(folder, Path(trained.path).stem), results)
    if not on_main_rank(lambda: bool(results.flat or results.matched)):  # test-dev has no labels
        raise ConfigError(
            f"{parts.script.path} gives no score for {trained.path}. It needs a test set, an "
            f"evaluator and an EvalHook. Or add --data ANNOTATIONS IMAGES."
        )
    return results


def _load(parts: Parts, trainer: Any, trained: Trained) -> tuple[Any, set[str]]:
    """Load the script's state. Returns its checkpointer, and the file's entries."""
    checkpointer = saving.checkpointer_of(parts, trainer)
    checkpointer.checkpointables["trainer"], parts.classes = trainer, trained.classes
    whole = d2compat.wrapping(trainer, "load_state_dict", partial(saving.load_whole_state, trainer))
    with reading_safely(trained.path), whole, as_stock_with_types(parts, checkpointer) as entries:
        fit = load_weights(checkpointer, trained.file, shown_as=trained.path)
    if fit.unfilled:
        raise ConfigError(
            f"{trained.path} has no weights that fit {first_few(fit.unfilled)}. Give the "
            f"overrides that it was trained with."
        )
    return checkpointer, entries


def _keep_files(scratch: Path, where: Destination, results: Results) -> None:
    """Move what the evaluators have written to a folder that no other evaluation overwrites."""
    entries = list(scratch.iterdir())
    source = entries[0] if entries == [scratch / "inference"] else scratch
    name = "+".join(test["name"] for test in results.tests.values())
    folder = where.folder_for(name, digest_of(results.weights, results.tests))
    if entries:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        where.link_to(folder, "")
        logger.info(f"The evaluator's files are in {folder}.")
