BIN := .venv/bin
# uv reads .python-version, and fetches that Python where it is missing.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --editable
# uv installs no bytecode. Unless Python may keep its own, every process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint docs

demo: .venv/installed
	$(BIN)/dualrl demo --out runs/demo

# Side by side, since the checks other than pytest use one core each.
test: .venv/installed-dev
	$(MAKE) --jobs=3 --output-sync=target lint docs pytest

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 20

docs: .venv/installed-dev
	$(BIN)/zensical build --strict

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed
