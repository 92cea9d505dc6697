"""Finds the code that a requeued `d2dist train` started with, before any rank exists."""

import argparse
import os
from pathlib import Path

from d2dist.cluster.job import Job
from d2dist.config.loading import find_config, typed_keys
from d2dist.config.preview import Preview, peek
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir import code_copy
from d2dist.output_dir.record import Command
from d2dist.run.start import absolute
from d2dist.start.history import History
from d2dist.user_code import Code


def code_to_run(args: argparse.Namespace) -> tuple[Code, Preview]:
    """The folder's copy, or else the user's own files, and its preview. Sets `args.config_file`."""
    refusal = None
    try:
        args.config_file = find_config(args.config_file)
        seen = peek(args.config_file, args.opts)
    except ConfigError as error:  # the file may have been spoilt or deleted since
        seen, refusal = peek(None, args.opts), error
    folder = Path(seen.output_dir).resolve() if seen.output_dir else None
    now = Command(config_file=absolute(args.config_file), overrides=args.opts)
    history = History.read(Job.from_env(os.environ), folder)
    if run := history.run_to_load(now, folder, "train.output_dir" in typed_keys(args.opts)):
        code = code_copy.read(run.place, run.command)
        has_ended = any(name.endswith("_final.pth") for name in run.record.checkpoints[-1:])
        if has_ended and folder not in (None, run.folder) and _is_edited(code):
            raise CheckpointError(
                f"This job has trained {run.folder} to its end with {args.config_file}, which has "
                f"changed since, and the folder is now {folder}. You may have edited it, or the "
                f"job's script may have written the next experiment into it. Give each experiment "
                f"a config file of its own, and a folder that is named by $SLURM_JOB_ID."
            )
        return code, peek(args.config_file, args.opts, code)
    if refusal:
        raise refusal
    return Code(), seen


def _is_edited(code: Code) -> bool:
    files = {Path(path): text for path, text in code.config_texts.items()}
    return any(path.is_file() and path.read_text() != text for path, text in files.items())
