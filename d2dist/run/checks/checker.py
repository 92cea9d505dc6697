"""Runs the declared checks on all ranks together, and stops the run at the first refusal."""

import hashlib
import logging
from typing import Any

from detectron2.utils import comm

from d2dist import errors
from d2dist.config.roles import role_of
from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.errors import ConfigError, D2DistError
from d2dist.loader.depth import refuse_clipping
from d2dist.output_dir.attempts import read_attempts
from d2dist.run.build import Run
from d2dist.run.checks.declared import CHECKS, Check, Stage
from d2dist.run.checks.findings import Finding, Note, Oddity, Refusal, how_to_overrule
from d2dist.settings import CHECKS as MAY_BE_SKIPPED

logger = logging.getLogger(__name__)


def run_checks(run: Run, *stages: Stage, training: bool) -> None:
    """Run those stages' checks, and add to `run.checked`. Every rank must call this."""
    if Stage.CONFIG in stages:
        guard_images(run)
        run.checked.update(on_main_rank(lambda: _checked_before(run)))
    for check in CHECKS:
        is_for_it = check.in_training if training else check.in_eval
        if check.stage in stages and (check.in_scripts if run.is_a_script else is_for_it):
            _run_check(check, run)


def guard_images(run: Run) -> None:
    """Have the check `images` cover each image that is read from now on."""
    refuse_clipping("images" not in run.settings.checks.skip)


def findings_of(check: Check, run: Run) -> list[Finding]:
    """What `check` finds on this rank. A refusal that is overruled becomes an oddity."""
    if check.name not in MAY_BE_SKIPPED:
        return list(check.find(run) or ())
    found: list[Finding] = []
    try:
        found.extend(check.find(run) or ())
    except D2DistError as error:
        found.append(Refusal(str(error)))
    skipped = tuple(run.settings.checks.skip)
    for place, finding in enumerate(found):
        if isinstance(finding, Refusal) and check.name in skipped:
            found[place] = Oddity(f"{finding.text} d2dist.checks.skip overrules this.")
        elif isinstance(finding, Refusal):
            found[place] = Refusal(f"{finding.text} {how_to_overrule(check.name, skipped)}")
    return found


def _run_check(check: Check, run: Run) -> None:
    digest = on_main_rank(lambda: _digest_of_input(check, run)) if check.keys else None
    if digest and run.checked.get(check.name, {}).get("input") == digest:
        return
    of_ranks = on_all_ranks(lambda: findings_of(check, run))
    found = list(dict.fromkeys(finding for findings in of_ranks for finding in findings))
    for finding in found if comm.is_main_process() else ():
        if not isinstance(finding, Refusal):
            level = logging.INFO if isinstance(finding, Note) else logging.WARNING
            logger.log(level, f"{check.name}: {finding.text}")
    if refusals := [finding.text for finding in found if isinstance(finding, Refusal)]:
        raise ConfigError("\n".join(refusals))
    warnings = [errors.respelt(finding.text) for finding in found if isinstance(finding, Oddity)]
    if digest or warnings:
        run.checked[check.name] = {"input": digest, "warnings": warnings}


def _checked_before(run: Run) -> dict[str, Any]:
    """What the checks found in the attempt before this one, if this one resumes."""
    attempts = read_attempts(run.plan.folder) if run.plan and run.plan.checkpoint else []
    return attempts[-1].checks if attempts else {}


def _digest_of_input(check: Check, run: Run) -> str | None:
    if not run.plan:
        return None
    values = [
        (key, value)
        for key, value in sorted(run.values.items())
        if key.startswith(check.keys) and role_of(key).decides_a_result
    ]
    leniency = check.name in run.settings.checks.skip, run.settings.data.max_bad_samples
    text = repr((values, leniency, check.data(run)))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
