"""Finds the code that a requeued `d2dist train` started with, before any rank exists."""

import argparse
import os
from pathlib import Path

from d2dist.cluster.job import Job
from d2dist.config.loading import find_config, typed_keys
from d2dist.config.preview import Preview, peek
from d2dist.errors import ConfigError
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
        return code, peek(args.config_file, args.opts, code)
    if refusal:
        raise refusal
    return Code(), seen
