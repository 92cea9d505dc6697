"""Has a requeued `d2dist train` go on with the config and the folder that it started with.

The record keeps the texts of the config's files, and they are run again. A pickle of the config
would lack what those files do beside it, such as registering datasets.
"""

import argparse
import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from d2dist.cluster.job import Job
from d2dist.config import overrides
from d2dist.config.changes import UNSET, Change, differences
from d2dist.config.loading import apply_overrides, find_config
from d2dist.config.preview import Preview, peek
from d2dist.config.values import config_values
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, first_few
from d2dist.output_dir import commands, job_notes
from d2dist.output_dir.record import Command

logger = logging.getLogger(__name__)

_FOLDER = "train.output_dir="
_WHY = "as when this command started"


def identify(args: argparse.Namespace) -> tuple[Command, Preview]:
    """This command and its config's preview, before any rank exists. Sets `args.config_file`."""
    job, words, refusal = Job.from_env(os.environ), _words(args), None
    try:
        args.config_file = find_config(args.config_file)
        previews = [peek(args.config_file, args.opts)]
    except ConfigError as error:  # the file may have been spoilt or deleted since
        previews, refusal = [peek(None, args.opts)], error

    def preview_for(earlier: Command) -> Preview:
        if earlier.words != words or earlier.config_files is None:
            return previews[0]
        if not any(each.files == earlier.config_files for each in previews):
            seen = peek(args.config_file, args.opts, earlier.config_files)
            previews.append(replace(seen, files=earlier.config_files))
        return next(each for each in previews if each.files == earlier.config_files)

    now = _command(job, words, previews[0])
    folders = [*filter(None, [now.folder]), *job_notes.folders_of(job)] if job else []
    known = commands.commands_of(job, folders) if job and now.restart else []
    earlier = commands.earlier_start(known, lambda each: _command(job, words, preview_for(each)))
    if refusal and not (earlier and earlier.config_files):
        raise refusal
    if earlier is None:
        return now, previews[0]
    again = replace(earlier, job=now.job, restart=now.restart, words=words)
    return again, replace(preview_for(earlier), output_dir=earlier.folder)


def _words(args: argparse.Namespace) -> str:
    """A digest of the command line, without what a script may choose anew in each attempt."""
    words = [str(Path(args.config_file).absolute())]
    for each in args.opts:
        key, _, value = each.partition("=")
        change = Change(key, UNSET, value)
        if key != "train.output_dir" and (change.affects_training or change.is_a_path_or_a_token):
            words.append(commands.without_times(each) if "/" in value else each)
    return commands.digest(words)


def _command(job: Job | None, words: str, seen: Preview) -> Command:
    lasting = {
        key: commands.without_times(value) if isinstance(value, str) else value
        for key, value in (seen.values or {}).items()
        if "seed" not in key  # it may come from the clock
    }
    return Command(
        job=job.name if job else None,
        restart=job.restarts if job else 0,
        words=words,
        folder=str(Path(seen.output_dir).resolve()) if seen.output_dir else None,
        values_digest=commands.digest(lasting),
    )


def link_the_typed_folder(overrides: Sequence[str], command: Command) -> None:
    """On the main rank: have a new dated name lead to the run, for the rest of the job's script."""
    typed = apply_overrides(OmegaConf.create(), [o for o in overrides if o.startswith(_FOLDER)])
    name = OmegaConf.select(typed, "train.output_dir", throw_on_resolution_failure=False)
    if not (name and command.config_files) or str(Path(name).resolve()) == command.folder:
        return
    with contextlib.suppress(OSError):  # the script has put files of its own there
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if Path(name).is_dir():
            Path(name).rmdir()
        Path(name).symlink_to(str(command.folder))
        logger.info(f"{name} is now a link to {command.folder}, where this command started.")


def keep_as_started(cfg: DictConfig, files: Mapping[str, str], command: Command) -> Command:
    """Put back into `cfg` what has changed though its `files` have not. Every rank must call this.

    Returns `command` with what a later attempt needs for that.
    """
    now, ranks = config_values(cfg), comm.get_world_size()
    if command.start is None:  # each rank has read the clock for itself
        own = {"values": now, "ranks": ranks}, str(Path(cfg.train.output_dir).resolve())
        start, folder = on_main_rank(lambda: own)
        _go_back_to_the_folder(cfg, differences(start["values"], now), folder)
        return replace(command, config_files=dict(files), start=start if command.job else None)
    if edited := [path for path, text in files.items() if _has_changed(path, text)]:
        logger.warning(
            f"{first_few(edited)} changed since this command started. It keeps the values that it "
            f"started with."
        )
    changes = differences(command.start["values"], now)
    on_the_main_rank = on_main_rank(lambda: changes)
    if ranks == command.start["ranks"]:  # a value may follow from their number, or from the rank
        for each in changes:
            if each in on_the_main_rank and _is_plain(each) and _is_restored(each):
                overrides.change(cfg, each.key, each.old, _WHY)
    _go_back_to_the_folder(cfg, changes, str(command.folder))
    return command


def _go_back_to_the_folder(cfg: DictConfig, changes: list[Change], folder: str) -> None:
    """If the folder's name holds another time, so may the paths that are made from it."""
    dated = [c for c in changes if _is_plain(c) and _differs_by_a_time(c)]
    for each in dated if any(each.key == "train.output_dir" for each in dated) else []:
        overrides.change(cfg, each.key, each.old, _WHY)
    if str(Path(cfg.train.output_dir).resolve()) != folder:
        overrides.change(cfg, "train.output_dir", folder, _WHY)


def _has_changed(path: str, text: str) -> bool:
    return "://" not in path and not (Path(path).is_file() and Path(path).read_text() == text)


def _is_plain(change: Change) -> bool:
    """Whether it can be undone. The checkpointer refuses any other that affects the training."""
    return not any(isinstance(each, dict) for each in (change.old, change.new))


def _differs_by_a_time(change: Change) -> bool:
    are_texts = isinstance(change.old, str) and isinstance(change.new, str)
    return are_texts and commands.without_times(change.old) == commands.without_times(change.new)


def _is_restored(change: Change) -> bool:
    """False for what belongs to one attempt: a scratch folder, a token or a port."""
    return not (change.is_a_path_or_a_token or change.key.startswith("d2dist.launch."))
