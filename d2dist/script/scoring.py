"""Gives a script's own evaluations the fast evaluators, and their scores an identity."""

import functools
import logging
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from pycocotools import cocoeval
from torch import nn

from d2dist.compat import patched
from d2dist.config.changes import Values
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.evaluation.classes import UNNAMED, ClassMatch
from d2dist.evaluation.evaluators import FastEvaluator
from d2dist.evaluation.ground_truth import forgetting_conversions
from d2dist.evaluation.identity import describe_by_config, digest_of, identify, scoring_keys
from d2dist.evaluation.old_libraries import what_evaluators_need
from d2dist.evaluation.same_weights import as_on_the_main_rank
from d2dist.evaluation.scoring import Results
from d2dist.output_dir.scores import Test, Tests
from d2dist.script.parts import Parts

_warn_once = functools.cache(logging.getLogger(__name__).warning)


def faster(parts: Parts, fast: type[FastEvaluator]) -> type:
    """A class that makes `fast` in the place of stock's, unless the script has changed stock's."""

    @functools.wraps(fast.stocks.__init__)  # type: ignore[misc]
    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        is_wanted = parts.settings.eval.evaluator == "auto" and find_spec("hotcoco")
        if kind is replacement and is_wanted and _functions_of(replacement) == unchanged:
            return _evaluator(parts, fast, *args, **kwargs)
        return object.__new__(kind)

    names = {"__new__": new, "__module__": fast.stocks.__module__}
    replacement = ABCMeta(fast.stocks.__name__, (fast.stocks,), names)
    replacement.register(fast)
    unchanged = _functions_of(replacement)
    return replacement


def _functions_of(evaluator: type) -> list[dict[str, Any]]:
    """Those of the class, of its module and of pycocotools that a script may patch."""
    module = sys.modules[evaluator.__module__]
    owners = evaluator, evaluator.__base__, module, cocoeval.COCOeval, cocoeval.Params
    return [
        {k: v for k, v in vars(owner).items() if callable(v) and k != evaluator.__name__}
        for owner in owners
    ]


def _evaluator(parts: Parts, fast: type, dataset_name: str, *args: Any, **kwargs: Any) -> Any:
    evaluator, match = fast(dataset_name, *args, **kwargs), _match_classes(parts, dataset_name)
    process = evaluator.process

    def process_matched(inputs: Any, outputs: Any) -> None:
        read = [{k: v for k, v in o.items() if k in ("instances", "proposals")} for o in outputs]
        process(inputs, list(map(match.outputs, read)))

    evaluator.process = process_matched
    if parts.tested is not None:
        parts.evaluators[dataset_name] = evaluator
    return evaluator


def _match_classes(parts: Parts, dataset: str) -> ClassMatch:
    classes = parts.settings.eval.match_classes and parts.classes
    match = ClassMatch(classes | {"stuff": []} if classes else UNNAMED, dataset)
    if match.places:
        _warn_once(
            f"{dataset} lists other classes than the training set, so they are matched by name. If "
            f"the script renumbers them itself, set d2dist.eval.match_classes=false."
        )
    return match


def score(parts: Parts, evaluate: Callable, model: nn.Module, changed: Values) -> Results:
    """Call a script's `evaluate` on every rank. `changed` are values that differ from training."""
    results, tested, evaluators = Results(), [], {}  # type: ignore[var-annotated]
    with (
        patched(parts, tested=tested, evaluators=evaluators),
        as_on_the_main_rank(model) as checksums,
        forgetting_conversions(),
    ):
        results.update(evaluate() or {})
    by_word: dict[str, list] = {}
    for names, data in tested:
        word = names[0] if len(names) == 1 and isinstance(results.get(names[0]), Mapping) else ""
        by_word.setdefault(word, []).append((names, data.records))
        if names and names[0] in evaluators:
            results.matched[word] = evaluators[names[0]], data.records or []
    results.weights = digest_of(checksums)
    results.tests = on_main_rank(lambda: _tests(by_word, parts.values, changed))
    return results


def _tests(by_word: dict[str, list], values: Values, changed: Values) -> Tests:
    settings = {k: v for k, v in (scoring_keys(values) | changed).items() if k != "DATASETS.TEST"}
    tests: Tests = {}
    for word, loaders in by_word.items():
        ids = {identify(records, names, settings) for names, records in loaders}
        name = "+".join(dict.fromkeys(name for names, _ in loaders for name in names))
        tests[word] = Test(name=name or "test", id=digest_of(sorted(ids)))
    return tests or {"": describe_by_config(values)}


def inference_on_dataset(parts: Parts, stocks: Callable, *args: Any, **kwargs: Any) -> Any:
    with what_evaluators_need():
        return stocks(*args, **kwargs)
