# Targets build .venv/ first, with CUDA where there is a driver. These change that:
#   CUDA=12.9       for GPU nodes whose nvidia-smi shows that version, or CUDA=none. It is remembered
#   TORCH=2.4       an environment of its own with that torch. PY=3.13 chooses its Python
#   PYTHON=/a/python    use that environment, and build none
.PHONY: setup interop demo test test-all test-slow coverage test-gpu bench-gpu lint pytest-installed

TORCH :=
PY :=
CUDA :=
VENV := .venv$(if $(TORCH),-torch$(TORCH))$(if $(PY),-py$(PY))

# A GPU machine may have no network, so the GPU targets never build. Without .venv/ they use python3.
GPU_PYTHON := $(or $(PYTHON),$(wildcard $(VENV)/bin/python),python3)

ifdef PYTHON
ENVIRONMENT :=
else
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/.ready
endif

# pip must leave NumPy alone, which an older torch is built for.
SAME_NUMPY = "numpy==$$("$(PYTHON)" -c "import numpy; print(numpy.__version__)")"

setup: $(ENVIRONMENT)

ifdef ENVIRONMENT
ifneq ($(filter-out $(shell cat $(VENV)/.cuda 2>/dev/null),$(CUDA)),)
.PHONY: $(ENVIRONMENT)
endif
$(ENVIRONMENT): environment.yml pyproject.toml setup.py tools/bootstrap.py
	python3 -m pip install --quiet --upgrade --target .bootstrap "py-rattler>=0.20,<0.31" pyyaml
	PYTHONPATH=.bootstrap python3 tools/bootstrap.py $(VENV) \
		--torch="$(TORCH)" --python="$(PY)" --cuda="$(CUDA)"
	rm -rf .bootstrap
	$(PYTHON) -m pip install --quiet --editable ".[test,draw]" $(SAME_NUMPY)
	@# conda would compile these, and rattler does not. A few files are not meant to compile.
	-$(PYTHON) -W ignore -m compileall -qq -j0 $(VENV)/lib/python3.??/site-packages
	touch $@
endif

# The libraries that some tests need.
interop: $(ENVIRONMENT)
	"$(PYTHON)" -m pip install --quiet --editable ".[interop]" $(SAME_NUMPY)
	@# lvis asks for an OpenCV that needs a screen's libraries, and works with the headless one.
	"$(PYTHON)" -m pip install --quiet --no-deps lvis

demo: $(ENVIRONMENT)
	"$(PYTHON)" tools/demo.py

pytest-installed: $(ENVIRONMENT)
	@"$(PYTHON)" -c "import pytest_timeout, xdist" 2>/dev/null || \
		"$(PYTHON)" -m pip install --quiet pytest pytest-timeout pytest-xdist

test: pytest-installed
	"$(PYTHON)" -m pytest -n 2 --dist worksteal -m "not long and not slow" $(ARGS)

test-all: pytest-installed
	"$(PYTHON)" -m pytest -n 3 --dist worksteal $(ARGS)

coverage: pytest-installed
	"$(PYTHON)" -m pip install --quiet "coverage>=7.13"
	"$(PYTHON)" -m coverage erase
	"$(PYTHON)" -m coverage run -m pytest -n 3 $(ARGS)
	"$(PYTHON)" -m coverage combine --quiet
	"$(PYTHON)" -m coverage report

test-slow: pytest-installed
	"$(PYTHON)" -m pytest -m slow $(ARGS)

test-gpu:
	"$(GPU_PYTHON)" -m tests.gpu $(ARGS)

bench-gpu:
	PYTHONPATH=".$${PYTHONPATH:+:$$PYTHONPATH}" "$(GPU_PYTHON)" benchmarks/gpu.py $(ARGS)

lint: $(ENVIRONMENT)
	"$(PYTHON)" -m pip install --quiet import-linter mypy ruff
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$$("$(PYTHON)" -c "import sysconfig; print(sysconfig.get_path('scripts'))")/lint-imports"
