PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
BENCH := .venv-bench
# A file's tests share compiled kernels and child processes, so each file stays in one worker.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# timm needs torchvision, which does not load beside a CPU build of torch. Its optimizers do not.
TIMM := --quiet --no-deps --upgrade timm==1.0.32
# These only run in child processes of tests. bitsandbytes must not find the package `kernels`, or it
# would try to download one, and torchtune needs an older torchao.
TRAINERS := --quiet --no-deps --upgrade bitsandbytes==0.51.0 axolotl==0.19.0 addict==2.4.0 \
	torchtune==0.6.1 torchao==0.14.1 torchdata==0.11.0 sentencepiece==0.2.3 tiktoken==0.14.0
# TorchRec asks for FBGEMM's CUDA build, in place of the CPU one.
TORCHREC := --quiet --no-deps torchrec==1.8.0
# The kernels are also compiled by the oldest Triton that we support, and by that of torch's CUDA build.
TRITONS := 3.6.0 3.7.1

# The tests start many processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test suite test-arm test-windows test-old-x86 quick lint docs demo bench sweep

test: $(READY)  ## Everything that CI runs. The suite builds the manual too.
	$(MAKE) --jobs 2 lint suite

suite: $(READY)
	$(PYTEST)

quick: $(READY)  ## The tests that fit in two minutes.
	$(PYTEST) -m "not slow and not huge"

# These run on x86-64 Debian 12, and set themselves up in build/platforms. ARGS goes to pytest.
test-arm:  ## The kernels on aarch64 Linux, under qemu.
	PYTHON=$(PYTHON) tests/platforms/arm.sh $(ARGS)

test-windows:  ## The kernels on Windows, under Wine.
	PYTHON=$(PYTHON) tests/platforms/windows.sh $(ARGS)

test-old-x86:  ## The kernels on CPUs without AVX-512 and without AVX, under qemu.
	PYTHON=$(PYTHON) tests/platforms/old-x86.sh $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## The manual, as a site in build/site.
	$(BIN)/mkdocs build --strict

demo: $(READY)  ## Train a recommender on torch.optim and on stepwell.
	$(BIN)/python examples/movielens.py

bench: $(BENCH)/ready  ## Speed beside the peers. Run nothing else meanwhile.
	$(BENCH)/bin/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BENCH)/bin/python -m benchmarks.scaling)

sweep: $(READY)  ## Every public name beside its peer, the worst first. Run nothing else meanwhile.
	$(BIN)/python -m benchmarks.sweep $(ARGS)

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	$(BIN)/pip install $(TIMM) --target .venv/apart
	$(BIN)/pip install $(TRAINERS) --target .venv/trainers
	for version in $(TRITONS); do \
		$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton-$$version \
			"triton==$$version; sys_platform == 'linux'" || exit 1; \
	done
	touch $@

# One requirement at a time, so that a peer which will not install costs only its own rows.
$(BENCH)/ready: benchmarks/requirements.txt requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet -c $< -e .
	touch $@.pending
	$(BENCH)/bin/pip install $(TIMM) --target $(BENCH)/apart || rm $@.pending
	$(BENCH)/bin/pip install $(TORCHREC) || rm -f $@.pending
	grep '^[a-z]' $< | while read -r requirement; do \
		$(BENCH)/bin/pip install --quiet -c $< "$$requirement" || rm -f $@.pending; \
	done
	mv $@.pending $@ 2>/dev/null || echo "Not every peer was installed; the next run tries again."
