PYTHON ?= python3
BIN := .venv/bin
# One more worker than cores, as a worker often waits for a server or a timeout.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 4
# A file stays on one worker, which shares its servers and engines. tests/conftest.py chooses the order.
BY_FILE := --dist loadfile --no-loadscope-reorder

# Without cached bytecode, each of the tests' hundreds of processes would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-all test-slow test-gpu test-simulated-gpu lint bench gpu-report soak

demo: .venv/.installed
	$(BIN)/impasto generate --model-path demo --prompt "a large red ring on sand" --seed 1 \
		--output-file-path outputs/demo.png

test: .venv/.installed-dev
	$(PYTEST) $(BY_FILE) -m 'not long and not slow'

test-long: .venv/.installed-dev
	$(PYTEST) $(BY_FILE) -m 'long and not slow'

test-all: .venv/.installed-dev
	$(PYTEST) $(BY_FILE) -m 'not slow'

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu

# Most of these tests are in two files, so workers share files.
test-simulated-gpu: .venv/.installed-dev
	IMPASTO_TEST_DEVICE=simulated $(PYTEST) --dist worksteal -m 'gpu and not slow'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/plans.py scenes --plans outputs/plans
	$(BIN)/python benchmarks/plans.py clips --plans outputs/plans
	$(BIN)/python benchmarks/plans.py cifar-ddim --plans outputs/plans
	$(BIN)/python benchmarks/plot_plans.py outputs/plans
	$(BIN)/python benchmarks/plans.py cifar
	$(BIN)/python benchmarks/plans.py compiled --plans outputs/plans
	$(BIN)/python benchmarks/floors.py coverage scenes --min-psnr 35 --plans outputs/floors
	$(BIN)/python benchmarks/floors.py coverage clips --min-psnr 40 --plans outputs/floors
	$(BIN)/python benchmarks/floors.py coverage cifar-ddim --min-psnr 25 --plans outputs/floors
	$(BIN)/python benchmarks/floors.py stack cifar-ddim --min-psnr 33 --samples 48 --plans outputs/floors
	$(BIN)/python benchmarks/int8_layers.py cifar-ddim
	$(BIN)/python benchmarks/speedup_rule.py scenes clips
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/few_steps.py image
	$(BIN)/python benchmarks/few_steps.py klein --rounds 1
	$(BIN)/python benchmarks/few_steps.py video
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/batch.py speed
	$(BIN)/python benchmarks/batch.py memory
	$(BIN)/python benchmarks/accelerate_pipeline.py
	$(BIN)/python benchmarks/controlnet.py
	$(BIN)/python benchmarks/weights.py
	$(BIN)/python benchmarks/int8_files.py
	$(BIN)/python benchmarks/int8_fidelity.py
	$(BIN)/python benchmarks/sparse_attention.py
	$(BIN)/python benchmarks/graph.py
	$(BIN)/python benchmarks/voice.py
	$(BIN)/python benchmarks/load.py
	$(BIN)/python benchmarks/replicas.py
	$(BIN)/python benchmarks/resume.py --size 128 --rounds 5
	$(BIN)/python benchmarks/several_models.py
	$(BIN)/python benchmarks/http_throughput.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/large.py wide --device cpu
	$(BIN)/python benchmarks/cold_start.py scenes
	$(BIN)/python benchmarks/cold_start.py full-width

# PIECES names the pieces to run; by default, all that have no result yet.
gpu-report: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu_report.py $(PIECES)

soak: .venv/.installed-dev
	$(BIN)/python benchmarks/soak.py images
	$(BIN)/python benchmarks/soak.py images --max-call-seconds 1
	$(BIN)/python benchmarks/soak.py videos

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes and, on Linux, about 6 GB."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
