# make demo        run the quickstart in the terminal: on a GPU, or else on two simulated ones
# make lab         open the quickstart in JupyterLab; with BUILD=cpu, either uses the CPU
# make test        run the tests; PYTEST_FLAGS=--gpu uses real hardware
# make test-all    also on a stricter simulator, on IPython 8, on Colab's versions, and with PyTorch, Numba-CUDA,
#                  JAX and CUDA 13 (a download of some GB)
# make test-torch TORCH=2.11  run the PyTorch tests on that version (another download of some GB)
# make test-wheel  install the wheel into a clean environment, and run the quickstart there
# make stress      run the long form of the stress tests
# make check       lint, formatting, types and import layers
# make bench       print each speed ratio beside its goal, with the libraries of test-all
# make hardware-wheels  download what tools/hardware.py needs on a machine with no network
#
# Each makes the environment that it needs, in .venvs/NAME from requirements/NAME.txt.

PYTHON ?= python3
PYTEST_FLAGS ?=
LAB_FLAGS ?=
# cpu, simulator, cuda12 or cuda13. Left empty, the machine decides.
BUILD ?=
# How many GPUs to simulate for demo and lab, even where there is a real one.
SIMULATOR ?=
NOTEBOOK ?= notebooks/quickstart.ipynb
# The version for test-torch, as MAJOR.MINOR.
TORCH ?= 2.11

TOOLS := .venvs/test/bin
# Many tests wait for a kernel or a browser, so there are more workers than a small machine has cores.
WORKERS ?= 3
PYTEST := -m pytest -n $(WORKERS) --dist loadfile $(PYTEST_FLAGS)
INSTALL := -m pip install --quiet --disable-pip-version-check

# Other environments repeat only the tests that depend on what differs there.
IPYTHON_TESTS := $(wildcard tests/cells/test_cells_*.py) tests/watching/test_screens.py \
	tests/isolate/test_isolate_cpu.py
WIDGET_TEST := tests/monitor/test_panel.py::test_a_notebook_gets_the_widget_with_a_static_table_until_unloading
CUPY_ADAPTER_TESTS := tests/guards/test_guards.py tests/guards/test_cuda.py tests/cells/test_cuda_cells.py
CUPY_HOOK_TESTS := tests/watching/test_stacks.py tests/watching/test_unchanged.py \
	tests/watching/test_verbose_asserts.py tests/checks/test_inside_same_code.py \
	tests/isolate/test_isolate_gpu.py
QUIRK_TESTS := $(CUPY_ADAPTER_TESTS) tests/faults --ignore tests/faults/test_help.py \
	tests/watching/test_stacks.py tests/cells/test_default_header.py

ifneq ($(filter demo lab,$(or $(MAKECMDGOALS),demo)),)
CHOSEN := $(if $(SIMULATOR),simulator,$(or $(BUILD),$(shell $(PYTHON) tools/pick_build.py)))
DEMO := .venvs/demo-$(CHOSEN)
# The CPU build has no CuPy, so it must not see a GPU.
DEMO_PYTHON := $(if $(filter cpu,$(CHOSEN)),CUDA_VISIBLE_DEVICES= )$(DEMO)/bin/python
ifeq ($(CHOSEN),simulator)
DEMO_PYTHON := $(DEMO)/bin/gpumagic simulate --gpus $(or $(SIMULATOR),2)
endif
endif

# Installs skip compiling, so the modules that are really used must be able to cache themselves.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test test-quirks test-ipython8 test-ipython7 check bench environments
.PHONY: test-all test-libraries test-torch test-wheel stress
.PRECIOUS: .venvs/%/.installed

demo: $(DEMO)/.installed
	$(DEMO_PYTHON) tools/run_notebook.py $(NOTEBOOK)

lab: $(DEMO)/.installed
	$(DEMO)/bin/python $(INSTALL) jupyterlab
	$(DEMO_PYTHON) -m jupyterlab --ServerApp.root_dir=. $(NOTEBOOK) $(LAB_FLAGS)

test-all: test test-quirks test-ipython8 test-ipython7 test-libraries

test: .venvs/test/.installed
	$(TOOLS)/python $(PYTEST)

# The fault and guard tests again, on a simulator that gives every inconvenient answer.
test-quirks: .venvs/test/.installed
	SIMULATOR_QUIRKS=all $(TOOLS)/python $(PYTEST) $(QUIRK_TESTS)

test-ipython8: .venvs/ipython8/.installed
	.venvs/ipython8/bin/python $(PYTEST) $(IPYTHON_TESTS) $(CUPY_ADAPTER_TESTS) $(CUPY_HOOK_TESTS)

test-ipython7: .venvs/ipython7/.installed
	.venvs/ipython7/bin/python $(PYTEST) $(IPYTHON_TESTS) $(WIDGET_TEST) \
		tests/libraries/test_inside_numba.py

# Two runs, so that CuPy's tests see a process that has imported no other library.
test-libraries: .venvs/libraries/.installed
	.venvs/libraries/bin/python $(PYTEST) tests/libraries
	SIMULATOR_QUIRKS=all .venvs/libraries/bin/python $(PYTEST) $(CUPY_ADAPTER_TESTS)

test-torch: .venvs/torch-$(TORCH)/.installed
	.venvs/torch-$(TORCH)/bin/python $(PYTEST) $(wildcard tests/libraries/test_*torch.py)

test-wheel: .venvs/test/.installed
	$(TOOLS)/python tools/check_wheel.py

stress: .venvs/test/.installed
	$(TOOLS)/python -m pytest --stress -m stress --timeout 0 $(PYTEST_FLAGS)

check: .venvs/test/.installed
	$(TOOLS)/ruff check
	$(TOOLS)/ruff format --check
	$(TOOLS)/mypy
	$(TOOLS)/lint-imports

bench: .venvs/libraries/.installed
	.venvs/libraries/bin/python benchmarks/run.py

environments: $(foreach name,libraries test ipython8 ipython7,.venvs/$(name)/.installed)

# Makes the target's environment, with the requirements in $(1).
define make_environment
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpumagic needs Python 3.11 or newer: try make PYTHON=python3.12")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --no-compile $(1) -e .
	@touch $@
endef

.venvs/%/.installed: requirements/%.txt $(wildcard requirements/*.txt) pyproject.toml
	$(call make_environment,-r $<)

# PyTorch's default build is for CUDA 12 up to version 2.10.
.venvs/torch-%/.installed: $(wildcard requirements/*.txt) pyproject.toml
	$(call make_environment,-r requirements/torch-cuda$(if $(filter 2.4 2.5 2.6 2.7 2.8 2.9 2.10,$*),12,13).txt 'torch==$*.*')

# The folder starts empty, since it must hold one version of each package.
.PHONY: hardware-wheels
hardware-wheels: FOR_PYTHON ?= 3.12
hardware-wheels: FOR_MACHINE ?= x86_64
hardware-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --only-binary :all: \
		--python-version $(FOR_PYTHON) --implementation cp \
		$(foreach tag,2014 _2_17 _2_24 _2_26 _2_27 _2_28 _2_34,--platform manylinux$(tag)_$(FOR_MACHINE)) \
		--dest build/wheels -r requirements/hardware.txt
	@du -sh build/wheels
