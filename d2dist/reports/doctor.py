"""`doctor`'s run of the declared checks, which goes on after a failure."""

import contextlib
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from torch import nn

from d2dist.config.loading import load_config, typed_keys
from d2dist.config.overrides import adapt_to_cpu
from d2dist.config.train_settings import ModelSettings
from d2dist.config.unread import require_an_effect
from d2dist.errors import D2DistError
from d2dist.output_dir.record import Command
from d2dist.run import start
from d2dist.run.build import Run, build_run
from d2dist.run.checks.checker import findings_of, guard_images
from d2dist.run.checks.declared import CHECKS
from d2dist.run.checks.findings import Oddity, Refusal
from d2dist.settings import Settings, read_settings
from d2dist.start.plan import Mode, StartPlan
from d2dist.user_code import Code


def check_config(path: str, overrides: Sequence[str], resume: bool) -> tuple[list[str], list[str]]:
    """Do on every rank what a run would, short of training. Returns findings and problems."""
    code = Code()
    try:
        cfg = load_config(path, overrides, code.config_texts)
    except Exception as error:
        own = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == path]
        place = f", line {own[-1].lineno}" if own else ""
        return [], [f"{path}{place}: {type(error).__name__}: {error}"]
    if not {"model", "dataloader", "train"} <= cfg.keys():
        read_settings(cfg)
        return ["note: this config lacks model, dataloader or train, so it is not tried."], []
    report = _Report()
    # Datasets and evaluators talk while they load, and may write a cache.
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        adapt_to_cpu(cfg)
        for key in (keys := typed_keys(overrides)):
            report.attempt("config", require_an_effect, cfg, key, keys)
        plan = report.plan(partial(start.describe_config, cfg, path, overrides), code, resume)
        build = partial(build_run, cfg, plan, scratch=scratch, kind=_RunWithStandIns)
        if run := report.attempt("config", build):
            report.check_all(run)
    return report.findings, [f"{subject}: {text}" for text, subject in report.problems.items()]


def _or_stand_in(part: str, stand_in: Callable[[], Any]) -> Any:
    def build(run: "_RunWithStandIns") -> Any:
        try:
            return getattr(Run, part).func(run)
        except Exception as error:
            run.errors[part] = error
            return stand_in()

    return cached_property(build)


class _RunWithStandIns(Run):
    """A part that most others need gets a stand-in if it fails. `require` raises its error."""

    is_only_tried = True
    settings = _or_stand_in("settings", Settings)
    model_settings = _or_stand_in("model_settings", ModelSettings)
    model = _or_stand_in("model", nn.Identity)

    @cached_property
    def errors(self) -> dict[str, Exception]:
        return {}

    def require(self, part: str) -> None:
        super().require(part)
        if part in self.errors:
            raise self.errors[part]


class _Report:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.problems: dict[str, str] = {}  # each text, with the first check that it stopped

    def plan(self, describe: Callable[[], dict], code: Code, resume: bool) -> StartPlan | None:
        """How `train` would start. If it would refuse, the checks go on as for a new run."""
        if not (asked := self.attempt("config", describe)):
            return None
        decide = partial(start.decide, code=code, resume=resume, claims=False, **asked)
        if (plan := self.attempt("start", decide)) and plan.checkpoint:
            self.findings.append(f"start: resumes {plan.checkpoint.path}")
            self.findings += [f"  {change}" for change in plan.changes]
        return plan or StartPlan(
            Path(asked["output_dir"] or "").resolve(), Mode.FRESH, Command(), seed=0
        )

    def check_all(self, run: Run) -> None:
        guard_images(run)
        failed = {*self.problems.values(), *["plan"] * (run.plan is None)}
        for check in (check for check in CHECKS if check.in_training):
            is_due = not failed.intersection(check.needs)
            own = self.attempt(check.name, findings_of, check, run) if is_due else None
            if own is None:
                failed.add(check.name)
                continue
            for finding in dict.fromkeys(each for found in comm.all_gather(own) for each in found):
                text = finding.text.strip().splitlines()[-1]
                if isinstance(finding, Refusal):
                    failed.add(check.name)
                    self.problems.setdefault(text, check.name)
                else:
                    warning = "warning: " * isinstance(finding, Oddity)
                    self.findings.append(f"{warning}{check.name}: {text}")

    def attempt(self, subject: str, work: Callable, *arguments: Any) -> Any:
        """The result of `work`, or None if it failed on any rank. Every rank must call this."""
        result = problem = None
        try:
            result = work(*arguments)
        except D2DistError as error:
            problem = str(error).strip().splitlines()[-1]
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = (str(error).strip() or "no message").splitlines()[-1]
            kind = f"{type(error).__name__}: "  # a worker's message has it already
            problem = f"{kind}{text.removeprefix(kind)} ({place.filename}, line {place.lineno})"
        found = [each for each in comm.all_gather(problem) if each]
        for text in found:
            self.problems.setdefault(text, subject)
        return None if found else result
