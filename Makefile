PYTHON ?= python3
BIN := .venv/bin
CODE := halfconv grammars kernels benchmarks examples tests
BENCHMARKS := approximations cpu_device saxpy_counts sectors conversion_time host_conversion opencl_streaming
COUNT := 5000
SEED := 0

# What a machine with CuPy, PyTorch for CUDA 13, llvmlite, ml_dtypes, networkx and pytest still lacks.
WHEELS := islpy lark libclang-ng nvidia-cuda-cccl nvidia-cuda-crt platformdirs pycparser
WHEELS += pyopencl pytools siphash24
WHEELS_PYTHON := 3.12
WHEELS_PLATFORMS := manylinux2014_x86_64 manylinux_2_17_x86_64 manylinux_2_27_x86_64 manylinux_2_28_x86_64

.PHONY: install test test-all fuzz demo bench wheels gpu

# pip byte-compiles what it copies, which leaves out an editable package.
install: .venv/installed
	@$(BIN)/python -m compileall -q halfconv grammars

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@

.venv/installed-gpu: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test,gpu]'
	@touch $@

test: install
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-all: test
	$(BIN)/pytest -q -n 2 -m slow

fuzz: install
	PYTHONPATH=tests $(BIN)/python -m fuzzing.campaign --count $(COUNT) --seed $(SEED) $(FUZZ_OPTIONS)

demo: install
	@if $(BIN)/python benchmarks/gpu/card.py >/dev/null 2>&1; then $(MAKE) -s .venv/installed-gpu; fi
	@mkdir -p build
	$(BIN)/halfconv kernels/saxpy.cu -o build/saxpy.cu --report build/saxpy.json --strict
	@echo "The converted kernel is in build/saxpy.cu, and its report in build/saxpy.json."

# A miss in one does not stop the others.
bench: install
	@status=0; echo "== benchmarks/speed/counted.py"; \
	$(BIN)/python benchmarks/speed/counted.py --chart docs/speed.svg || status=1; \
	for name in $(BENCHMARKS); do \
	    echo; echo "== benchmarks/$$name.py"; $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

wheels: | $(BIN)/pip
	rm -rf .wheels
	@mkdir -p build
	$(BIN)/python benchmarks/gpu/offline.py --requirements > build/constraints.txt
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --dest .wheels --constraint build/constraints.txt \
	    --implementation cp --python-version $(WHEELS_PYTHON) $(WHEELS_PLATFORMS:%=--platform %) $(WHEELS)
	@du -sh .wheels

# Given a PYTHON or .wheels/, it needs no network. Otherwise it installs into .venv first.
ifeq ($(origin PYTHON)$(wildcard .wheels),file)
gpu:
	@$(PYTHON) benchmarks/gpu/card.py
	@$(MAKE) -s install .venv/installed-gpu
	@$(BIN)/python benchmarks/gpu/offline.py $(GPU_OPTIONS)
else
gpu:
	@$(PYTHON) benchmarks/gpu/offline.py $(GPU_OPTIONS)
endif
