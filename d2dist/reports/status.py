"""What an output folder and SLURM say of a run. It imports no torch, and reads no checkpoint."""

import math
import os
import re
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from d2dist.errors import ConfigError
from d2dist.output_dir import lock
from d2dist.output_dir.attempts import Attempt, read_attempts
from d2dist.output_dir.metrics import Curves, contents_of, known_mode, read_curves
from d2dist.output_dir.record import Record
from d2dist.output_dir.scores import Scored, read_scores
from d2dist.reports.queue import Queue
from d2dist.reports.run_scores import by_test, curves_of_the_training, latest_and_best

VERSION = 1

_SILENT_FOR_S = 1800
_MOST_SCORES = 6


@dataclass
class RunFiles:
    """What a run's folder holds. Among the `curves`, only those of scores are whole."""

    folder: Path
    record: Record
    attempts: list[Attempt]
    curves: Curves
    evaluations: list[Scored]
    is_locked: bool

    @classmethod
    def read(cls, folder: Path) -> "RunFiles":
        is_locked, attempts = lock.is_held(folder), read_attempts(folder)
        named = {name for attempt in attempts for name in attempt.metrics}
        named |= {attempt.best["metric"] for attempt in attempts[-1:] if attempt.best}
        curves = read_curves(folder, named.__contains__ if attempts else _is_a_score_of_stocks)
        if not attempts:
            attempts = _unrecorded_attempt(folder, curves)
        return cls(folder, Record.read(folder), attempts, curves, read_scores(folder), is_locked)

    @property
    def job(self) -> str | None:
        recorded = job.name.rpartition("/")[2] if (job := self.record.latest.job) else None
        return (self.attempts[-1].job if self.attempts else None) or recorded

    @property
    def is_finished(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].state == "finished" and not self.is_locked

    @property
    def unfinished_job(self) -> str | None:
        return None if self.is_finished else self.job


def summarise(files: RunFiles, queue: Queue) -> dict[str, Any]:
    """What `d2dist status --json` prints for one folder. docs/status.md describes it."""
    attempts, curves = files.attempts, files.curves
    state, job = _state(files, queue)
    if not attempts and state not in ("running", "queued"):
        raise ConfigError(
            f"{files.folder} holds no run that has begun to train. If its job is queued or "
            f"starting, try again later. Otherwise, give a run's train.output_dir."
        )
    for each in attempts:
        is_live = each is attempts[-1] and state == "running" and not job.get("is_starting")
        if each.state == "running" and not is_live:
            each.state, each.reason = "failed", each.reason or "killed, or its node was lost"
    last = attempts[-1] if attempts else Attempt(0, 0)
    judged = next((each for each in reversed(attempts) if each.slow_ranks is not None), last)
    lost = [_lost(*pair) for pair in zip(attempts, [*attempts[1:], None], strict=False)]
    kinds = dict.fromkeys(kind for each in attempts for kind in each.seconds)
    return {
        "version": VERSION,
        "state": state,
        "job": job.get("id"),
        "steps": last.end_step,
        "max_iter": last.max_iter,
        "epoch": _last(curves, "epoch"),
        "seconds_left": None if state == "finished" else _seconds_left(attempts, curves),
        "steps_lost": sum(lost),
        "seconds": {k: sum(each.seconds.get(k, 0) for each in attempts) for k in kinds},
        "attempts": [_shown(each, n) for each, n in zip(attempts, lost, strict=True)],
        "scores": _scores(files, last),
        "tests": by_test(files.evaluations, last.end_step),
        "slow_ranks": judged.slow_ranks or [],
        "data_wait": judged.data_wait,
        "warnings": [text for check in last.checks.values() for text in check["warnings"]],
        "commit": files.record.commit,
        "code_changes": files.record.code_changes,
    }


def headline_scores(names: Iterable[str]) -> list[str]:
    """The first score and the usual summaries, or the first few if there are none of those."""
    names = list(names)
    usual = [n for n in names if n.rpartition("/")[2] in ("AP", "AP50", "PQ", "mIoU", "val_loss")]
    return list(dict.fromkeys([*names[:1], *usual] if usual else names))[:_MOST_SCORES]


def iteration_scored(logged_at: int | None, run: dict[str, Any]) -> int | None:
    """The iteration whose weights were scored. As in stock, the last scores stand one later."""
    ends = {each["max_iter"] for each in run["attempts"] if each["end_step"] == each["max_iter"]}
    return logged_at and logged_at - (logged_at in ends)


def _shown(attempt: Attempt, lost: int) -> dict[str, Any]:
    fields = {k: v for k, v in asdict(attempt).items() if k not in ("metrics", "best", "checks")}
    return {**fields, "steps_lost": lost}


def _lost(attempt: Attempt, following: Attempt | None) -> int:
    if following is not None:
        return max(0, attempt.end_step - following.start_step)
    has_lost = attempt.state in ("failed", "stopped") and attempt.saved_step is not None
    return max(0, attempt.end_step - (attempt.saved_step or 0)) if has_lost else 0


def _seconds_left(attempts: list[Attempt], curves: Curves) -> float | None:
    """The time left at the pace of the latest attempt that trained, with its evaluations."""
    last = attempts[-1] if attempts else None
    for each in reversed(attempts):
        if last and last.max_iter and each.seconds and each.end_step > each.start_step:
            pace = sum(each.seconds.values()) / (each.end_step - each.start_step)
            return pace * (last.max_iter - last.end_step)
    return _last(curves, "eta_seconds")


def _last(curves: Curves, name: str) -> float | None:
    return curves[name][-1][1] if name in curves and math.isfinite(curves[name][-1][1]) else None


def _is_a_score_of_stocks(name: str) -> bool:
    """Stock's metrics.json does not tell scores from statistics, such as fast_rcnn/cls_accuracy."""
    return "/" in name and known_mode(name) == "max"


def _scores(files: RunFiles, last: Attempt) -> dict[str, Any]:
    """Those of the training's evaluations. The one that chooses model_best.pth comes first."""
    chosen = last.best or {}
    logged = [
        *filter(None, [chosen.get("metric")]),
        *(n for a in files.attempts for n in a.metrics),
    ]
    curves = {name: files.curves.get(name, []) for name in logged}
    return latest_and_best(
        curves | curves_of_the_training(files.evaluations, last.end_step), chosen
    )


def _state(files: RunFiles, queue: Queue) -> tuple[str, dict[str, Any]]:
    """The run's state, and its job's `id` and whether that `is_starting` another attempt."""
    last = files.attempts[-1] if files.attempts else Attempt(0, 0, state="none")
    job: dict[str, Any] = {"id": files.job}
    ended = "failed" if last.state == "running" else last.state
    if files.is_finished:
        return ended, job
    status, own = queue.status_of(files.job), files.record.latest.job
    has_its_id = own and own.name.rpartition("/")[2] == status.fields.get("JobId")
    if own and has_its_id and not own.is_among(status.as_attempt(own.name)):
        return ended, job  # the id is another job's by now
    job["id"] = status.listed_id or job["id"]
    in_slurm = status.fields.get("JobState", "")
    is_later = None not in (status.restarts, last.restart) and status.restarts != last.restart
    if in_slurm.startswith(("PENDING", "REQUEUE")) or (in_slurm == "COMPLETING" and is_later):
        return "queued", job
    if in_slurm and status.is_live and is_later:
        return "running", job | {"is_starting": True}
    # From another node, a lock shows only by its age.
    is_fresh = time.time() < (last.updated or 0) + _SILENT_FOR_S
    is_elsewhere = last.state == "running" and is_fresh and os.uname().nodename not in last.nodes
    if files.is_locked or (in_slurm and status.is_live and is_elsewhere):
        return "running", job
    return ended, job


def _unrecorded_attempt(folder: Path, curves: Curves) -> list[Attempt]:
    """All that detectron2 or release 0.1.0 has trained, as one attempt. They recorded none."""
    newest = Path(contents_of(folder / "last_checkpoint").decode(errors="replace").strip()).stem
    number = newest.rpartition("_")[2]
    logged = curves["total_loss"][-1][0] + 1 if "total_loss" in curves else 0
    attempt = Attempt(0, max(logged, int(number) + 1 if number.isdecimal() else 0))
    attempt.metrics = list(filter(_is_a_score_of_stocks, curves))
    attempt.state = "finished" if number == "final" else "stopped"
    found = re.search(rb"(?m)^  (?:max_iter|MAX_ITER): (\d+)$", contents_of(folder / "config.yaml"))
    attempt.max_iter = int(found[1]) if found else None
    return [attempt] if logged or newest else []
