"""Has a requeued `d2dist train` go on with the config and the folder that it started with.

The record keeps the texts of the config's files, and they are run again. A pickle of the config
would lack what those files do beside it, such as registering datasets.
"""

import argparse
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig

from d2dist.cluster.job import Job
from d2dist.config import overrides
from d2dist.config.changes import Change, differences
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview, peek
from d2dist.config.values import config_values
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, first_few
from d2dist.output_dir import commands, job_notes
from d2dist.output_dir.record import Command

logger = logging.getLogger(__name__)

_FOLDER = "train.output_dir="


def identify(args: argparse.Namespace) -> tuple[Command, Preview]:
    """This command and its config's preview, before any rank exists. Sets `args.config_file`."""
    typed, refusal = args.config_file, None
    try:
        args.config_file = find_config(typed)
        seen = peek(args.config_file, args.opts)
    except ConfigError as error:  # the file may have been spoilt or deleted since
        seen, refusal = peek(None, args.opts), error
    job = Job.from_env(os.environ)
    now = _command(job, typed, args.opts, seen)
    if job and now.restart:
        folders = [*filter(None, [now.folder]), *job_notes.folders_of(job)]
        if earlier := commands.earlier_start(now, commands.commands_of(job, folders)):
            if earlier.start:
                seen, refusal = peek(args.config_file, args.opts, earlier.start["files"]), None
            now = replace(earlier, job=now.job, restart=now.restart, words=now.words)
            seen = replace(seen, output_dir=now.folder)
    if refusal and not now.is_finished:
        raise refusal
    return now, seen


def _command(job: Job | None, config_file: str, opts: list[str], seen: Preview) -> Command:
    # A script may choose a port, or a folder's name, anew in each attempt.
    words = [each for each in opts if not each.startswith((_FOLDER, "d2dist.launch."))]
    return Command(
        job=job.name if job else None,
        restart=job.restarts if job else 0,
        words=commands.digest([str(Path(config_file).absolute()), *words]),
        folder=str(Path(seen.output_dir).resolve()) if seen.output_dir else None,
        folder_is_typed=any(each.startswith(_FOLDER) for each in opts),
        files_digest=commands.digest(seen.files),
        values_digest=commands.digest(seen.values),
    )


def keep_as_started(cfg: DictConfig, files: Mapping[str, str], command: Command) -> Command:
    """Put back into `cfg` what has changed though its `files` have not. Every rank must call this.

    Returns `command` with what a later attempt needs for that.
    """
    now, ranks = config_values(cfg), comm.get_world_size()
    if command.start is None:
        start = {"files": dict(files), "values": now, "ranks": ranks}
        return replace(command, start=start) if command.job else command
    edited = [path for path, text in files.items() if _has_changed(path, text)]
    if edited:
        logger.warning(
            f"{first_few(edited)} changed since this command started. It keeps the values that it "
            f"started with."
        )
    old = command.start["values"]
    changes = on_main_rank(lambda: differences(old, now))
    name = Path(str(command.folder)).name
    for each in changes:
        follows_the_folder = isinstance(each.old, str) and name in Path(each.old).parts
        # A value may follow from the number of ranks, and differ from rank to rank.
        is_comparable = ranks == command.start["ranks"] and now.get(each.key) == each.new
        if _is_plain(each) and (follows_the_folder or (is_comparable and _is_restored(each))):
            overrides.change(cfg, each.key, each.old, "as when this command started")
    if str(Path(cfg.train.output_dir).resolve()) != command.folder:
        overrides.change(cfg, "train.output_dir", command.folder, "as when this command started")
    return command


def _has_changed(path: str, text: str) -> bool:
    return "://" not in path and not (Path(path).is_file() and Path(path).read_text() == text)


def _is_plain(change: Change) -> bool:
    """Whether it can be undone. The checkpointer refuses any other that affects the training."""
    return not any(isinstance(each, dict) for each in (change.old, change.new))


def _is_restored(change: Change) -> bool:
    """False for what belongs to one attempt: a scratch folder, a token or a port."""
    return not (change.is_a_path_or_a_token or change.key.startswith("d2dist.launch."))
