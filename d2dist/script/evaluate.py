"""`d2dist eval` and `d2dist predict` for a script's run.

The folder's copy of the script runs up to its `train`, and so builds the model in its own way.
"""

import argparse
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2 import engine
from detectron2.data import DatasetMapper
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from detectron2.utils.logger import setup_logger

from d2dist import d2compat, rng
from d2dist.checkpoint.trained import Trained, average_in
from d2dist.checkpoint.untrusted import reading_safely
from d2dist.checkpoint.weights import load_weights
from d2dist.compat import patched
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
from d2dist.loader.depth import refuse_clipping
from d2dist.output_dir import code_copy
from d2dist.output_dir.results import Destination
from d2dist.preemption.stopper import Stopper
from d2dist.run.as_trained import directory_of, working_in
from d2dist.run.evaluate import folder_for, keep_scores
from d2dist.run.test_sets import register_a_coco_file
from d2dist.script import replacements, saving
from d2dist.script.checked import load_test_data
from d2dist.script.configs import Config, Yacs, config_of
from d2dist.script.loading import as_stock_with_types
from d2dist.script.parts import Parts
from d2dist.script.program import Script, is_d2dists
from d2dist.script.scoring import score
from d2dist.script.training import is_stocks_detector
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

    def work(parts: _Rerun, config: Config, trainer: Any) -> None:
        hooks = [hook for hook in d2compat.hooks_of(trainer) if isinstance(hook, engine.EvalHook)]
        parts.refuses_unknown_classes = bool(args.data) or is_stocks_detector(bare(trainer.model))
        if args.data:
            config.use_test_set(trainer, *register_a_coco_file(*args.data))
        changed = {key: parts.values.get(key) for key, _, _ in named if key.lower()[:6] == "model."}
        for trained in checkpoints:
            logger.info(f"Evaluating {trained.path}.")
            folder, results = folder_for(trained, typed), Results()
            model = _load(parts, trainer, trained).model
            with tempfile.TemporaryDirectory() as scratch, world.evaluating():
                config.redirect_output(scratch)
                for hook in hooks:
                    with rng.preserved():
                        results.add(score(parts, d2compat.evaluation_of(hook), model, changed))
                if not on_main_rank(lambda: bool(results.flat)):  # noqa: B023
                    raise ConfigError(
                        f"{parts.script.path} gives no score for {trained.path}. It needs a test "
                        f"set, an evaluator and an EvalHook. Or add --data ANNOTATIONS IMAGES."
                    )
                if folder and comm.is_main_process():
                    _keep_files(
                        Path(scratch), Destination(folder, Path(trained.path).stem), results
                    )
            keep_scores(trained, folder, results)
            on_main_rank(partial(hand_over, trained, results))

    stopper = Stopper(seen.settings.preemption)
    with stopper, stopper.at_any_moment():
        _with_its_trainer(checkpoints[0], args.opts, seen, work)


def predict(trained: Trained, args: argparse.Namespace, pictures: Pictures, seen: Preview) -> Any:
    """Returns what `Predictor.run` does."""

    def work(parts: _Rerun, config: Config, trainer: Any) -> Any:
        checkpointer, model = _load(parts, trainer, trained), bare(trainer.model)
        if state := checkpointer.checkpointables.get("ema_state"):  # as `export` does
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

    return _with_its_trainer(trained, args.opts, seen, work)


class _Done(BaseException):
    """Ends the script in its `train`. Its handlers of an `Exception` let this through."""


class _Rerun(Parts):
    """The parts of a script that writes into `scratch`, and has what the user types now."""

    is_only_scored = True

    def __init__(self, script: Script, typed: Sequence[str], device: str, scratch: str) -> None:
        super().__init__(script)
        self._edits, self._scratch = (typed, device), scratch
        self.spelling.separator, self.has_begun_to_train = "=", True

    def note_config(self, cfg: Any) -> None:
        if config := config_of(cfg):
            config.edit_for_scoring(*self._edits)
            config.redirect_output(self._scratch)
        super().note_config(cfg)


def _with_its_trainer(trained: Trained, typed: Sequence[str], seen: Preview, work: Callable) -> Any:
    """The result of `work(parts, config, trainer)`, where the script would begin to train."""
    command, folder = trained.command, Path(trained.path).resolve().parent
    assert command and command.script
    code = code_copy.read(folder, command)
    directory = directory_of(command, folder, code).resolve()
    for path, text in list(code.config_texts.items()):  # the project may have moved
        code.config_texts.setdefault(
            os.path.normpath(directory / os.path.relpath(path, command.directory)), text
        )
    script = Script([*command.script, *filter(is_d2dists, typed)], str(directory), code)
    typed = [_from_here(word) for word in typed if not is_d2dists(word)]

    def instead_of_training(trainer: Any, *_: Any) -> None:
        if not parts.config or isinstance(parts.config, Yacs):
            parts.note_config(getattr(trainer, "cfg", parts.config and parts.config.cfg))
        if parts.config:
            if not logging.getLogger("detectron2").handlers:
                setup_logger(distributed_rank=comm.get_rank())
            refuse_clipping("images" not in parts.settings.checks.skip)
            with EventStorage(trained.iteration or 0) as trainer.storage:
                raise _Done(work(parts, parts.config, trainer))
        raise ConfigError(f"{script.path} shows d2dist no config. Have it call default_setup.")

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(working_in(directory))
        stack.enter_context(
            replacements.installed(parts := _Rerun(script, typed, seen.device, scratch))
        )
        both = dict.fromkeys(["train", "before_train"], instead_of_training)
        stack.enter_context(patched(engine.TrainerBase, **both))
        try:
            script.execute()
        except _Done as done:
            return done.args[0]
    raise ConfigError(f"{script.path}, as {folder} keeps it, has ended before it built a trainer.")


def _from_here(override: str) -> str:
    """Have a typed path count from where the user stands."""
    key, _, value = override.partition("=")
    is_there = os.path.isfile(value) or ("/" in value and os.path.exists(value))
    return f"{key}={os.path.abspath(value)}" if is_there else override


def _load(parts: Parts, trainer: Any, trained: Trained) -> Any:
    """Load the weights and the script's own state. Returns the script's checkpointer."""
    checkpointer = saving.checkpointer_of(parts, trainer)
    checkpointer.checkpointables["trainer"], parts.classes = trainer, trained.classes
    whole = d2compat.wrapping(trainer, "load_state_dict", partial(saving.load_whole_state, trainer))
    with reading_safely(trained.path), whole, as_stock_with_types(parts, checkpointer):
        fit = load_weights(checkpointer, trained.file, shown_as=trained.path)
    if fit.unfilled:
        raise ConfigError(
            f"{trained.path} has no weights that fit {first_few(fit.unfilled)}. Give the "
            f"overrides that it was trained with."
        )
    return checkpointer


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
