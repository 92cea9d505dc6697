# Every target builds .venv/ first. `make test PYTHON=/path/to/python` uses that Python instead.
.PHONY: setup demo test test-slow lint pytest-installed

ifdef PYTHON
ENVIRONMENT :=
else
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/.ready
endif

setup: $(ENVIRONMENT)

.venv/.ready: environment.yml pyproject.toml setup.py
	python3 -m pip install --quiet --upgrade --target .bootstrap "py-rattler>=0.20,<0.31" pyyaml
	PYTHONPATH=.bootstrap python3 tools/bootstrap.py environment.yml .venv
	rm -rf .bootstrap
	.venv/bin/python -m pip install --quiet --editable ".[test]"
	@# conda would compile these, and rattler does not. A few files are not meant to compile.
	-.venv/bin/python -m compileall -qq -j0 .venv/lib/python3.12/site-packages
	touch $@

demo: $(ENVIRONMENT)
	"$(PYTHON)" tools/demo.py

pytest-installed: $(ENVIRONMENT)
	@"$(PYTHON)" -c "import pytest_timeout, xdist" 2>/dev/null || \
		"$(PYTHON)" -m pip install --quiet pytest pytest-timeout pytest-xdist

test: pytest-installed
	"$(PYTHON)" -m pytest -n 2 $(ARGS)

test-slow: pytest-installed
	"$(PYTHON)" -m pytest -m slow $(ARGS)

lint: $(ENVIRONMENT)
	"$(PYTHON)" -m pip install --quiet import-linter mypy ruff
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$$("$(PYTHON)" -c "import sysconfig; print(sysconfig.get_path('scripts'))")/lint-imports"
