"""The manual and the public surface agree with the code."""

import argparse
import importlib
import inspect
import json
import re

import pytest
from detectron2.engine import default_argument_parser

import d2dist
from d2dist.cli import COMMANDS
from d2dist.cli.arguments import add_launch_flags
from d2dist.settings import all_keys
from tests.commands import Command
from tests.support import PYTHON, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page_and_the_tutorial_shows_its_config():
    readme, tutorial = ((ROOT / name).read_text() for name in ("README.md", "docs/tutorial.md"))
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme
    ] == []
    assert f"```python\n{(ROOT / 'examples' / 'fine_tune.py').read_text()}```" in tutorial


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help_with_an_example(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"d2dist.cli.{command}").main(["--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: d2dist {command} ")
    assert re.search(rf"\nexamples?:\n  (srun )?d2dist {command} ", text)


def test_the_flags_mean_what_detectron2s_do():
    add_launch_flags(own := argparse.ArgumentParser())
    assert (
        vars(own.parse_args([])).items() <= vars(default_argument_parser().parse_args([])).items()
    )


def test_every_key_is_listed_with_its_default():
    rows = re.findall(
        r"^\| `(d2dist\.[\w.]+)` \| `(.*?)` \|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert dict(rows) == {key: json.dumps(default).strip('"') for key, default in all_keys()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_sbatch_scripts_are_the_tested_ones(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)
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
