PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
UV := $(BIN)/uv pip install --quiet --system-certs --python .venv --constraint constraints.txt
# Empty, it leaves each module to be compiled at its first import.
COMPILE = yes

.PHONY: run dev test test-rest test-all quick test-nemo2 test-new-slurm test-torches test-lowest chaos lint docs

# The whole pipeline on the mock cluster. Pass options as in: make run ARGS="--set train.max_steps=300"
run: .venv/installed
	@$(BIN)/python -m flows.pretrain $(ARGS)

dev: .venv/installed-dev

LEFT_OUT = nemo2 or thorough
QUICK = not (slow or slurm or kubernetes or megatron)
FIRST = pipeline or $(QUICK)
PYTEST = $(BIN)/pytest --dist loadgroup --no-loadscope-reorder --max-worker-restart 0

# The quick tests and the whole default pipeline. They need no root and no other program.
test: dev
	$(PYTEST) -n 3 -m "($(FIRST)) and not ($(LEFT_OUT))" $(ARGS)

# What CI runs next. More workers than a small machine has cores, since the real clusters' tests mostly wait.
test-rest: dev
	$(PYTEST) -n 4 -m "not ($(FIRST) or $(LEFT_OUT))" $(ARGS)

# Before a release. With the thorough tests, CI would take over its limit of 55 minutes.
test-all: dev
	$(PYTEST) -n 4 -m "not nemo2" $(ARGS)

# For the edit loop: no torch, no Prefect server and no real cluster.
quick: dev
	$(BIN)/pytest -q -n 2 -m "$(QUICK) and not ($(LEFT_OUT))" $(ARGS)

# NeMo 2 itself, on CPUs. Its venv takes minutes to build, so CI leaves it out.
test-nemo2: dev
	tests/train/engines/install-nemo2
	$(BIN)/pytest -m nemo2 tests/train/engines $(ARGS)

# The Slurm tests against Slurm 24.11. Its system takes minutes to build, so CI leaves it out.
test-new-slurm: dev
	tests/clusters/slurm/in-trixie.sh $(BIN)/pytest -m slurm tests/blocks/contract tests/blocks/slurm $(ARGS)

# The GPUs' settings on the versions of torch between the two that CI takes. Each is a download of 3 GB.
test-torches: export TORCHES ?= 2.9 2.10 2.11 2.12 2.13 2.14 2.15
test-torches: dev
	.ci/install-torch $(TORCHES)
	$(BIN)/pytest -n 2 --dist loadgroup tests/train/test_gpu_settings.py tests/flows/test_torches.py $(ARGS)

# The default pipeline and the tests of what our packages do for us, with the lowest versions that
# pyproject.toml accepts. Its venv has a torch of its own, so CI leaves it out.
test-lowest: dev
	.ci/install-lowest
	.tools/lowest/bin/pytest -m "not (slurm or kubernetes or megatron or $(LEFT_OUT))" tests/blocks tests/data \
		tests/contract tests/model tests/flows/test_cli.py tests/flows/test_pipeline.py tests/train/test_options.py \
		tests/train/fine_tuning/test_init_from.py --ignore tests/data/test_model_files.py -k "not megatrons" $(ARGS)

chaos: dev
	CHAOS_SEQUENCES=1000 CHAOS_MOMENTS=25 DAMAGE_ALL=1 $(BIN)/pytest -s -o faulthandler_timeout=0 --timeout 0 tests/chaos $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: dev
	$(BIN)/python -m docs.generate

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Name one with: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

# Only pip reads pip.conf, which may offer a smaller build of torch than PyPI's.
$(BIN)/uv: | $(BIN)/python
	@echo "Installing into .venv, which takes a minute or two the first time." >&2
	@$(PIP) --no-deps $(if $(COMPILE),,--no-compile) torch >&2
	@$(PIP) uv >&2

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	@$(UV) $(if $(COMPILE),--compile-bytecode) --editable . >&2
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV) $(if $(COMPILE),--compile-bytecode) --editable ".[dev]"
	@touch $@ .venv/installed
