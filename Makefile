PYTHON ?= python3
VENV = .venv/bin/python

.PHONY: train test check-device

train: .venv/installed
	$(VENV) train.py $(ARGS)

# The tests hold flatgpt equal to other libraries, so they need the extras.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(VENV) -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# Installs nothing, since a GPU's machine may have no network: it takes .venv if that is there.
check-device:
	$(or $(wildcard $(VENV)),$(PYTHON)) -m pytest -v -m 'not hub' -k 'real_device or cuda or gpus or mps' $(ARGS)

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flatgpt needs Python 3.11 or newer; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(VENV) -m pip install --quiet -r requirements.txt
	@touch $@

.venv/installed-dev: .venv/installed pyproject.toml
	$(VENV) -m pip install --quiet --editable '.[dev]'
	@touch $@
