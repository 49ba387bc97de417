# Every target sets up what it needs, in a virtual environment.
unexport PYTHONDONTWRITEBYTECODE
VENV ?= .venv
GPU_VENV ?= .venv-gpu
PYTHON ?=
OLDEST ?= python3.10
NEWEST ?= python3.14
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py lmbucket/kernels/build_interface.py \
	$(wildcard requirements/* lmbucket/kernels/csrc/*)

.PHONY: demo test pytest test-slow test-pythons lint test-install test-hub gpu install clean

install: $(VENV)/.installed

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(BIN)/lmbucket data get pydoc --out corpora --force
	$(BIN)/lmbucket train --config data/recipes/demo.toml --out runs/demo
	$(BIN)/lmbucket eval runs/demo corpora/pydoc.test.txt
	$(BIN)/lmbucket generate runs/demo --count 5 --temperature 0.7 --seed 0

# Side by side, since the linters use one core.
test: $(VENV)/.developer
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# Two processes of one thread each get through small tests faster than one of two.
# Up to Python 3.12 they run on NumPy 1, so those about NumPy run apart, on NumPy 2. Moving a run
# between the two starts from NumPy 1.
pytest: $(VENV)/.developer $(VENV)/numpy2
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal -q \
		-m "not hub and not install and not slow" --ignore tests/compatibility/test_user_code.py \
		--ignore tests/compatibility/test_processes.py
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV))/numpy2 $(BIN)/pytest -n 2 -q tests/compatibility

test-slow: $(VENV)/.developer
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -q -m slow

test-pythons:
	$(MAKE) test PYTHON=$(OLDEST) VENV=.venv-oldest
	$(MAKE) test PYTHON=$(NEWEST) VENV=.venv-newest

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(VENV)/.developer
	$(BIN)/pip install --quiet uv
	LMBUCKET_NEWEST_PYTHON=$(NEWEST) $(BIN)/pytest -q -m install

# transformers gets a folder of its own, because it wants an older tokenizers.
test-hub: $(VENV)/.developer
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/transformers torch==2.13.0 transformers minicons \
		sentence-transformers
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

# From Python 3.13 on, MXNet is installed apart and its wish for numpy<2 is ignored.
$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-warn-conflicts --editable .
	$(BIN)/pip install --quiet --no-deps mxnet==1.9.1
	touch $@

$(VENV)/.developer: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-warn-conflicts --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps mxnet==1.9.1
	touch $@ $(VENV)/.installed

$(VENV)/numpy2: | $(BIN)/python
	$(BIN)/pip install --quiet --no-warn-conflicts --only-binary numpy --target $@ 'numpy>=2'

clean:
	rm -rf $(VENV) $(GPU_VENV) .venv-oldest .venv-newest build dist *.egg-info
	rm -f lmbucket/kernels/*.so lmbucket/kernels/_interface.py
