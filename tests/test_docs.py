"""The manual and the public surface agree with the code."""

import inspect
import json
import re

import pytest

import d2dist
from d2dist.settings import all_keys
from tests.support import PYTHON, ROOT, Command

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_every_key_is_listed_with_its_default():
    rows = re.findall(
        r"^\| `(d2dist\.[\w.]+)` \| `(.*?)` \|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert dict(rows) == {key: json.dumps(default).strip('"') for key, default in all_keys()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_sbatch_scripts_are_the_tested_ones(page):
    for target in re.findall(r"\]\((?!http|#)([^)# ]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
    tested = [each.read_text() for each in ROOT.glob("examples/*.sbatch")]
    for script in re.findall(r"```bash\n(#!/bin/bash.*?)```", page.read_text(), re.S):
        assert script in tested


def test_the_api_page_has_every_exported_name_with_its_arguments():
    rows = dict(
        re.findall(r"^\| `(\w+)(?:\((.*?)\))?` \|", (ROOT / "docs/api.md").read_text(), re.M)
    )
    assert sorted(rows) == d2dist.__all__
    for name, arguments in rows.items():
        if not name.endswith("Error"):
            real = list(inspect.signature(getattr(d2dist, name)).parameters)
            assert re.findall(r"(?:^|, )\**(\w+)", arguments) == real, name


@pytest.mark.long
def test_the_collectives_need_no_detectron2():
    code = (
        "import sys; sys.modules['detectron2'] = None; import d2dist; print(d2dist.all_gather(7))"
    )
    assert "[7]" in Command(PYTHON, "-c", code).succeeds().output
