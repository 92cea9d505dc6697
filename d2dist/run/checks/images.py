"""Looks for deep images among a few of the training set. loader/depth.py guards the rest."""

import contextlib

from PIL import Image

from d2dist.errors import first_few
from d2dist.loader.depth import problem_with_depth
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Oddity, Refusal


def check(run: Run) -> Findings:
    found, problems = run.training_set, {}
    names = [name for sample in found.samples.values() for name in sample.file_names]
    for name in names if found.has_stocks_mapper else ():
        with contextlib.suppress(Exception), Image.open(name) as image:  # or the loader reports it
            if problem := problem_with_depth(image, found.mapper.image_format):
                problems[name] = problem
    if problems:
        kind = Refusal if len(problems) > run.settings.data.max_bad_samples else Oddity
        name, problem = problems.popitem()
        others = f" The same holds for {first_few([*problems], 2)}." if problems else ""
        yield kind(f"{found.name} cannot use {name}: {problem}.{others}")
