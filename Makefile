# Every target sets up what it needs, in a virtual environment.
unexport PYTHONDONTWRITEBYTECODE
VENV ?= .venv
GPU_VENV ?= .venv-gpu
PYTHON ?=
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard lmbucket/kernels/csrc/*)

.PHONY: demo test lint test-install test-hub gpu install clean

install: $(VENV)/.installed

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(BIN)/lmbucket data get pydoc --out corpora --force
	$(BIN)/lmbucket train --config data/recipes/demo.toml --out runs/demo
	$(BIN)/lmbucket eval runs/demo corpora/pydoc.test.txt
	$(BIN)/lmbucket generate runs/demo --count 5 --temperature 0.7 --seed 0

# Two processes of one thread each get through small tests faster than one of two.
test: lint
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 -q -m "not hub and not install"

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(VENV)/.developer
	$(BIN)/pytest -q -m install

# transformers gets a folder of its own, because it wants an older tokenizers.
test-hub: $(VENV)/.developer
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/transformers torch==2.13.0 transformers minicons
	LMBUCKET_TRANSFORMERS=$(abspath $(VENV))/transformers $(BIN)/pytest -q -s -m hub

# In an environment of its own. The CPU build's record stays, so that pip never puts that back.
gpu: $(GPU_VENV)/.cuda
	@$(GPU_VENV)/bin/lmbucket speed --train data/samples/train.txt --ctx gpu:0
	$(GPU_VENV)/bin/pytest -q -m gpu

$(GPU_VENV)/.cuda: $(BUILD_INPUTS)
	test -x $(GPU_VENV)/bin/python || sh scripts/make_venv.sh $(GPU_VENV) $(PYTHON)
	$(GPU_VENV)/bin/pip install --quiet --editable '.[dev,cuda]'
	$(GPU_VENV)/bin/pip install --quiet --no-deps mxnet-cu117==1.9.1
	touch $@

$(BIN)/python:
	sh scripts/make_venv.sh $(VENV) $(PYTHON)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.developer: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

clean:
	rm -rf $(VENV) $(GPU_VENV) build dist *.egg-info lmbucket/kernels/*.so
