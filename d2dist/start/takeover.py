"""Carries a plan out in the run's folder, and keeps the command's entry in the record."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from d2dist.config.changes import Values, places_in_the_output_dir
from d2dist.config.roles import INITIAL_WEIGHTS, role_of
from d2dist.errors import first_few
from d2dist.output_dir import code_copy, job_notes
from d2dist.output_dir.record import Command, Record
from d2dist.output_dir.run_folder import RunFolder
from d2dist.start.plan import Mode, StartPlan
from d2dist.user_code import Code, Source

logger = logging.getLogger(__name__)


class Takeover:
    """Until `begin`, the folder stays as it was. Only the main rank may change it.

    Args:
        config: the values that the run trains with, once none is left open.
        files: what stock would write into the folder, by name.
    """

    def __init__(
        self,
        plan: StartPlan,
        folder: RunFolder,
        code: Code,
        config: Values | None,
        files: Mapping[str, bytes] = {},
    ) -> None:
        self.plan, self.folder, self.config = plan, folder, config
        self._code, self._files = code, files
        self.has_begun = self._is_adopted = False

    @property
    def trained_by(self) -> tuple[str | None, Values | None]:
        """The id and the config of the command that has trained the present weights."""
        if (point := self.plan.checkpoint) and not self._is_adopted:
            return point.command, point.config
        return self.plan.command.id, self.config

    def begin(self) -> None:
        """Take the folder over. A fresh start moves the earlier run away."""
        plan, folder = self.plan, self.folder
        if self.has_begun:
            return
        places = places_in_the_output_dir(self.config or {}).items()
        named = [Path(rest.lstrip("/")) for key, rest in places if role_of(key).decides_a_result]
        inputs = {path.parts[0] for path in named if path.parts}
        checkpoint = plan.checkpoint and plan.checkpoint.path
        folder.begin(checkpoint or None, is_fresh=plan.mode is Mode.FRESH, inputs=inputs)
        self.has_begun = True
        if folder.job:
            job_notes.note_command(folder.job, plan.folder, plan.command.id)
        if plan.changes:
            lines = "".join(f"\n  {change}" for change in plan.changes)
            logger.warning(f"This run differs from the one that it resumes:{lines}")
        if not checkpoint:
            self.adopt(0)

    def adopt(self, step: int) -> None:
        """From `step` on, the run has this command's config and code.

        A resume does this only in its first step, since it may end before it has trained.
        """
        if self._is_adopted:
            return
        self._is_adopted = True
        for name, contents in self._files.items():
            self.folder.write(name, contents)
        with self.folder.editing() as record:
            earlier, sources = record.latest, self._sources_after(record.latest)
            command = replace(self.plan.command, config=self.config)
            if self.plan.checkpoint and self.config and earlier.config:  # it started from those
                weights = earlier.config.keys() & INITIAL_WEIGHTS
                command.config = self.config | {key: earlier.config[key] for key in weights}
            command.sources = code_copy.entries_of(sources)
            if edited := command.edited_since(earlier):
                logger.warning(
                    f"This run's code has changed since it stopped: {first_few(edited, 20)}."
                )
            if earlier.code and not edited:
                command.code = earlier.code
            else:
                command.code = (
                    f"{code_copy.NAME}/{len({c.code for c in record.commands} - {None}) + 1}"
                )
            code_copy.write(
                self.folder.path / command.code, self._lacking(command, earlier, sources)
            )
            self._note_the_commit(record, step, edited)
            record.commands = [*(c for c in record.commands if c.id != command.id), command]

    def note_save(self) -> None:
        """The command has added a checkpoint."""
        if self.folder.job:
            job_notes.note_progress(self.folder.job)
        self._update(has_saved=True)

    def note_finish(self) -> None:
        self._update(is_finished=True)

    def _update(self, **facts: bool) -> None:
        """Set `facts` in the command's entry, and copy the modules that were imported late."""
        with self.folder.editing() as record:
            if (command := record.command(self.plan.command.id)) and command.code:
                vars(command).update(facts)
                late = {n: s for n, s in self._code.sources().items() if n not in command.sources}
                code_copy.write(self.folder.path / command.code, late)
                command.sources |= code_copy.entries_of(late)

    def _sources_after(self, earlier: Command) -> dict[str, Source]:
        """This process's files, and the modules of `earlier` that it may yet import."""
        sources = self._code.sources()
        paths = {source.path for source in sources.values()}
        for name, entry in earlier.sources.items():
            path = Path(entry["path"])
            if (
                entry.get("module")
                and name not in sources
                and str(path) not in paths
                and path.exists()
            ):
                sources[name] = Source(str(path), path.read_bytes(), entry["module"])
        return sources

    @staticmethod
    def _lacking(
        command: Command, earlier: Command, sources: dict[str, Source]
    ) -> dict[str, Source]:
        is_shared = command.code == earlier.code
        return {n: s for n, s in sources.items() if not (is_shared and n in earlier.sources)}

    def _note_the_commit(self, record: Record, step: int, edited: list[str]) -> None:
        former = record.commit
        if edited or former is None:  # a later commit of the same files changes nothing
            record.commit = code_copy.commit_around(self.plan.command.config_file)
        if edited:
            commits = {"former_commit": former, "commit": record.commit}
            record.code_changes.append({"step": step, "files": edited, **commits})
