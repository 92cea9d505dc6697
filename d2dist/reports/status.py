"""What an output folder and SLURM say of a run. It imports no torch."""

import contextlib
import os
import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from d2dist.cluster import scontrol
from d2dist.cluster.job import Status
from d2dist.errors import ConfigError, LaunchError
from d2dist.output_dir import lock
from d2dist.output_dir.attempts import Attempt, read_attempts
from d2dist.output_dir.metrics import Curves, contents_of, usual_mode
from d2dist.output_dir.record import Record

VERSION = 1

_SCONTROL_S = 1
_SILENT_FOR_S = 1800
_OF_TRAINING = ("rpn/", "roi_head/", "fast_rcnn/", "mask_rcnn/", "retinanet/")
_MOST_SCORES = 6


def summarise(folder: Path, curves: Curves) -> dict[str, Any]:
    """What `d2dist status --json` prints. docs/fine-tuning.md describes it."""
    attempts = read_attempts(folder) or _unrecorded_attempt(folder, curves)
    record = Record.read(folder)
    state, job = _state(folder, attempts, record)
    if not attempts and state not in ("running", "queued"):
        raise ConfigError(
            f"{folder} holds no run that has begun to train. Give a train.output_dir."
        )
    for each in attempts:
        is_live = each is attempts[-1] and state == "running" and not job.get("is_starting")
        if each.state == "running" and not is_live:
            each.state, each.reason = "failed", each.reason or "killed, or its node was lost"
    last = attempts[-1] if attempts else Attempt(0, 0)
    lost = [_lost(*pair) for pair in zip(attempts, [*attempts[1:], None], strict=False)]
    kinds = dict.fromkeys(kind for each in attempts for kind in each.seconds)
    return {
        "version": VERSION,
        "state": state,
        "job": job.get("id"),
        "steps": last.end_step,
        "max_iter": last.max_iter,
        "epoch": curves["epoch"][-1][1] if "epoch" in curves else None,
        "seconds_left": None if state == "finished" else _seconds_left(attempts, curves),
        "steps_lost": sum(lost),
        "seconds": {k: sum(each.seconds.get(k, 0) for each in attempts) for k in kinds},
        "attempts": [_shown(each, n) for each, n in zip(attempts, lost, strict=True)],
        "scores": _scores(attempts, curves),
        "commit": record.commit,
        "code_changes": record.code_changes,
    }


def headline_scores(run: dict[str, Any]) -> list[str]:
    """The first score and the usual summaries, or the first few if there are none of those."""
    names = list(run["scores"])
    usual = [n for n in names if n.rpartition("/")[2] in ("AP", "AP50", "PQ", "mIoU", "val_loss")]
    return list(dict.fromkeys([*names[:1], *usual] if usual else names))[:_MOST_SCORES]


def _shown(attempt: Attempt, lost: int) -> dict[str, Any]:
    fields = {k: v for k, v in asdict(attempt).items() if k not in ("metrics", "best")}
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
    return curves["eta_seconds"][-1][1] if "eta_seconds" in curves else None


def _scores(attempts: list[Attempt], curves: Curves) -> dict[str, Any]:
    """Each metric's latest and best value. The one that chooses model_best.pth comes first."""
    chosen = (attempts[-1].best if attempts else None) or {}
    names = [chosen.get("metric"), *(name for each in attempts for name in each.metrics)]
    names += [name for name in curves if "/" in name and not name.startswith(_OF_TRAINING)]
    scores = {}
    for name in filter(curves.__contains__, dict.fromkeys(map(str, names))):
        mode = chosen["mode"] if name == chosen.get("metric") else usual_mode(name)
        best = (min if mode == "min" else max)(curves[name], key=lambda point: point[1])
        (at, latest), (best_at, value) = curves[name][-1], best
        scores[name] = {"latest": latest, "latest_at": at, "best": value, "best_at": best_at}
    return scores


def _state(folder: Path, attempts: list[Attempt], record: Record) -> tuple[str, dict[str, Any]]:
    """The run's state, and its job's `id` and whether that `is_starting` another attempt."""
    last, is_held = attempts[-1] if attempts else Attempt(0, 0, state="none"), lock.is_held(folder)
    job = {"id": last.job or _last_job(record)}
    if last.state == "finished" and not is_held:
        return "finished", job
    status = _ask_slurm(job["id"])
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
    if is_held or (in_slurm and status.is_live and is_elsewhere):
        return "running", job
    return {"running": "failed"}.get(last.state, last.state), job


def _last_job(record: Record) -> str | None:
    return next((each.job.rpartition("/")[2] for each in record.commands[-1:] if each.job), None)


def _ask_slurm(job: str | None) -> Status:
    with contextlib.suppress(LaunchError):  # there is no SLURM here, or it has forgotten the job
        if job and re.fullmatch(r"\d[\d_]*", job):
            return Status(scontrol.show("job", job, tries=1, timeout_s=_SCONTROL_S))
    return Status({})


def _unrecorded_attempt(folder: Path, curves: Curves) -> list[Attempt]:
    """All that detectron2 or release 0.1.0 has trained, as one attempt. They recorded none."""
    newest = Path(contents_of(folder / "last_checkpoint").decode(errors="replace").strip()).stem
    number = newest.rpartition("_")[2]
    logged = curves["total_loss"][-1][0] + 1 if "total_loss" in curves else 0
    attempt = Attempt(0, max(logged, int(number) + 1 if number.isdecimal() else 0))
    attempt.state = "finished" if number == "final" else "stopped"
    found = re.search(rb"(?m)^  (?:max_iter|MAX_ITER): (\d+)$", contents_of(folder / "config.yaml"))
    attempt.max_iter = int(found[1]) if found else None
    return [attempt] if logged or newest else []
