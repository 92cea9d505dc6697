"""A run's scores, by test. Only scores of one test are ever compared."""

import math
from collections.abc import Sequence
from typing import Any

from d2dist.output_dir.metrics import Curves, known_mode
from d2dist.output_dir.scores import Scored, test_of


def curves_of_the_training(evaluations: Sequence[Scored], steps: int) -> Curves:
    """Each metric's scores on the test that last gave it, without those of steps that were lost."""
    curves: Curves = {}
    tests: dict[str, Any] = {}
    for scored in evaluations:
        if scored.checkpoint or scored.iteration is None or scored.iteration > steps:
            continue
        for name, value in scored.scores.items():
            _, test = test_of(name, scored.tests)
            is_another = test and tests.get(name) and test["id"] != tests[name]["id"]
            earlier = [] if is_another else curves.get(name, [])
            while earlier and earlier[-1][0] >= scored.iteration:
                earlier.pop()
            earlier.append((scored.iteration, math.nan if value is None else value))
            curves[name], tests[name] = earlier, test
    return curves


def latest_and_best(curves: Curves, chosen: dict[str, str]) -> dict[str, Any]:
    """The best is None if the metric's direction is neither known nor `chosen` by the config."""
    scores = {}
    for name, points in curves.items():
        if finite := [point for point in points if math.isfinite(point[1])]:
            mode = chosen["mode"] if name == chosen.get("metric") else known_mode(name)
            best_at, best = (min if mode == "min" else max)(finite, key=lambda point: point[1])
            latest_at, latest = points[-1]
            scores[name] = {
                "latest": latest if math.isfinite(latest) else None,
                "latest_at": latest_at,
                "best": best if mode else None,
                "best_at": best_at if mode else None,
            }
    return scores


def by_test(evaluations: Sequence[Scored], steps: int) -> list[dict[str, Any]]:
    """A row for each test, with the scores of the latest weights that any command has put to it."""
    rows: dict[Any, dict[str, Any]] = {}
    kept = [
        scored for scored in evaluations if scored.checkpoint or (scored.iteration or 0) <= steps
    ]
    # The last evaluation is logged one iteration after the final checkpoint's.
    for scored in sorted(kept, key=lambda scored: min(scored.iteration or 0, steps - 1)):
        found: dict[Any, dict[str, Any]] = {}
        for name, value in scored.scores.items():
            word, test = test_of(name, scored.tests)
            facts: dict[str, Any] = {
                "test_set": test["name"] if test else "",
                "test": test and test["id"],
            }
            facts |= {"checkpoint": scored.checkpoint, "iteration": scored.iteration}
            row = found.setdefault(facts["test"], {**facts, "scores": {}})
            is_led = word and word != "val_loss"
            row["scores"][name.replace(f"{word}/", "", 1) if is_led else name] = value
        rows |= found
    return sorted(rows.values(), key=lambda row: row["test_set"])
