"""A user's script and its command line. This imports no detectron2, which the script does."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from d2dist.cluster.job import Job
from d2dist.config.roles import OUTPUT_DIRS
from d2dist.errors import ConfigError
from d2dist.output_dir import code_copy
from d2dist.output_dir.record import Command
from d2dist.settings import all_keys, read_settings
from d2dist.start.history import History
from d2dist.user_code import Code

_OF_A_NODE = "--dist-url", "--machine-rank", "--num-machines"


def is_d2dists(word: str) -> bool:
    return word.startswith("d2dist.") and "=" in word


@dataclass(frozen=True)
class Script:
    """`words` start with the script, as it was typed in `directory`."""

    words: Sequence[str]
    directory: str = field(default_factory=os.getcwd)
    code: Code = field(default_factory=Code)
    has_saved: bool = False  # in an earlier attempt of this job

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.directory, self.words[0]))

    @property
    def argv(self) -> list[str]:
        return [word for word in self.words if not is_d2dists(word)]

    @property
    def command_line(self) -> list[str]:
        """The words that are the same on each node and in each attempt, for a run's record."""
        own, words = [self.path], iter(self.words[1:])
        for word in words:
            if word in _OF_A_NODE:
                next(words, None)
            elif word.partition("=")[0] not in ("--resume", *_OF_A_NODE):
                own.append(word)
        return own

    def keys(self) -> DictConfig:
        """A config of the `d2dist.KEY=VALUE` words. Raises if one is not valid."""
        for word in dict(all_keys()).keys() & self.words:
            raise ConfigError(f"{word} has no value. Write {word}=VALUE, for a yacs script too.")
        cfg = OmegaConf.create()
        for key, _, value in (word.partition("=") for word in filter(is_d2dists, self.words)):
            try:
                cfg.merge_with_dotlist([f"{key}={'null' if value == 'None' else value}"])
            except Exception as error:
                raise ConfigError(f"The value of {key}, {value!r}, does not parse.") from error
        read_settings(cfg)
        return cfg

    def as_its_job_began_it(self) -> "Script":
        """This script with its folder's copy of the code, if a requeue is starting it again."""
        runs = [r for r in History.read(Job.from_env(os.environ), None).runs if not r.is_reached]
        same = [run for run in runs if run.command.script == self.command_line]
        for run in same or [run for run in runs if self._differs_only_in_folder(run.command)]:
            code = code_copy.read(run.place, run.command)
            return replace(self, code=code, has_saved=run.command.has_saved)
        return self

    def _differs_only_in_folder(self, then: Command) -> bool:
        old, new, config = then.script or [], self.command_line, then.config or {}
        folders = [(key, config[key]) for key in OUTPUT_DIRS if key in config]
        naming_it = {word for key, folder in folders for word in (folder, f"{key}={folder}")}
        differing = {before for before, now in zip(old, new, strict=False) if before != now}
        return len(old) == len(new) and differing <= naming_it and not then.is_finished

    def execute(self, name: str = "__main__") -> None:
        """Run the script as Python does, as the module `name`."""
        sys.argv = self.argv
        sys.meta_path.insert(0, self.code)
        if (folder := str(Path(self.path).resolve().parent)) not in sys.path[:1]:
            sys.path.insert(0, folder)
        self.code.run(self.path, name)
