# Each target sets up what it needs in .venv. Pick another torch with, say, `make test TORCH=torch==2.6.0`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
CUDA_VENV ?= .venv-cuda
PINNED_VENV ?= .venv-pinned
# These are the oldest versions that qrepack supports, which applications pin.
PINNED := transformers==4.54.0 diffusers==0.36.0 peft==0.17.0
PYTEST := python -m pytest -q --numprocesses $(JOBS) --dist loadfile
export PATH := $(BIN):$(PATH)
# Many checks start a Python of their own, and each would compile qrepack and the tests again.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := $(shell find csrc -type f)
FORMATTED_SOURCES := $(NATIVE_SOURCES) $(wildcard tests/native/* tests/stand_in/*.cpp tests/stand_in/*.h)
NATIVE_TESTS := -GNinja -DQREPACK_NATIVE_TESTS=ON --log-level=WARNING
ARM_CXX := aarch64-linux-gnu-g++
MINGW_CXX := x86_64-w64-mingw32-g++-posix
PTXAS_TARGETS ?= 75 86 90
# A check that lacks its tool is skipped aloud, and fails in CI.
missing = echo "$@ did not run: it needs $(1)."; test -z "$$CI"

.PHONY: demo test lint test-python test-pinned test-architectures test-devices test-native test-neon test-compilers test-ptxas test-quanto
.PHONY: benchmarks gpu-check gpu-rehearsal gpu-wheels format

demo: $(VENV)/installed
	$(BIN)/qrepack bench

# The checks share the cores, so idle OpenMP threads must not spin. ALSO adds targets, which start first.
test:
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --jobs $(JOBS) $(ALSO) lint test-native test-devices test-quanto test-neon test-ptxas test-python

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED_SOURCES)

test-python: $(VENV)/quanto-compiled
	$(BIN)/$(PYTEST) --ignore tests/test_processes.py

# These files are slow, and hardly touch the libraries.
UNPINNED := load/test_batched load/test_memory save/test_save patches/test_fsdp formats/test_fuzz formats/test_fuzz_imports
test-pinned: $(PINNED_VENV)/installed
	PATH=$(abspath $(PINNED_VENV))/bin:$$PATH $(PYTEST) $(UNPINNED:%=--ignore tests/%.py) tests/libraries tests/load \
		tests/patches tests/destination tests/save tests/convert tests/formats tests/stored tests/files/test_hub.py \
		tests/test_architectures.py tests/test_docs.py

# The sweeps of loads and of exports, over every architecture that can be built small.
test-architectures: $(VENV)/installed
	QREPACK_SWEEP=all $(BIN)/python -m pytest -q tests/libraries/test_sweep.py tests/formats/test_export_sweep.py

test-devices: $(VENV)/quanto-compiled
	$(BIN)/python -m pytest -q tests/test_processes.py

# The CPU kernels, and the source of the CUDA kernels run on the host, under ASan and UBSan.
test-native: $(VENV)/installed
	$(BIN)/cmake -S . -B build/sanitized $(NATIVE_TESTS) -DQREPACK_SANITIZE=ON -DCMAKE_CXX_FLAGS='-O1 -Werror'
	$(BIN)/cmake --build build/sanitized
	build/sanitized/native_tests
	build/sanitized/native_fuzz $(FUZZ)
	$(CXX) -std=c++17 -O2 -march=native -ffp-contract=off -Wall -Wextra -Werror -Icsrc tests/native/division_test.cpp -o build/division_test
	build/division_test

test-neon: $(VENV)/installed
ifeq ($(and $(shell command -v $(ARM_CXX)),$(shell command -v qemu-aarch64)),)
	@$(call missing,$(ARM_CXX) and qemu-aarch64 (Debian: g++-aarch64-linux-gnu qemu-user))
else
	$(BIN)/cmake -S . -B build/arm $(NATIVE_TESTS) -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=$(ARM_CXX) -DCMAKE_CXX_FLAGS='-O2 -Werror' -DCMAKE_EXE_LINKER_FLAGS=-static -DQREPACK_OPENMP=OFF
	$(BIN)/cmake --build build/arm --target native_tests
	qemu-aarch64 build/arm/native_tests
endif

# Other toolchains: clang without OpenMP, which also runs the native tests, and MinGW for Windows, which only builds.
test-compilers: $(VENV)/installed
ifeq ($(and $(shell command -v clang++),$(shell command -v $(MINGW_CXX))),)
	@$(call missing,clang++ and $(MINGW_CXX) (Debian: clang g++-mingw-w64-x86-64-posix))
else
	$(BIN)/cmake -S . -B build/clang $(NATIVE_TESTS) -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS='-O2 -Werror'
	$(BIN)/cmake --build build/clang --target native_tests
	build/clang/native_tests
	$(BIN)/cmake -S . -B build/mingw $(NATIVE_TESTS) -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 \
		-DCMAKE_CXX_COMPILER=$(MINGW_CXX) -DCMAKE_CXX_FLAGS='-O2 -Werror' -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BIN)/cmake --build build/mingw --target native_tests
endif

# Compiles the CUDA kernels, and fails if one spills registers or uses local memory.
test-ptxas:
ifeq ($(shell command -v nvcc),)
	@$(call missing,nvcc)
else
	mkdir -p build
	nvcc -std=c++17 -fmad=false -Icsrc -Werror all-warnings -Xptxas -warn-spills,-warn-lmem-usage,-Werror --threads 0 \
		$(foreach sm,$(PTXAS_TARGETS),-gencode arch=compute_$(sm),code=sm_$(sm)) -fatbin csrc/cuda/kernels.cu -o build/ptxas.fatbin
endif

test-quanto: $(VENV)/quanto-compiled
	$(BIN)/python scripts/quanto_suite.py

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks $(OPTIONS)

# Uses the machine's own Python and torch, and no network. docs/gpu.md has the details.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(STEPS)

# The same script on the CUDA build of torch, over a stand-in for the GPU. RUN gives that Python other arguments.
RUN ?= scripts/gpu_check.py $(STEPS)
gpu-rehearsal: $(CUDA_VENV)/installed build/stand_in/libcuda.so.1 | $(VENV)/installed
	QREPACK_REHEARSAL=1 LD_PRELOAD=$(abspath build/stand_in/libcuda.so.1) \
		PYTHONPATH=$(CURDIR):$(CURDIR)/tests/stand_in/site $(CUDA_VENV)/bin/python $(RUN)

build/stand_in/libcuda.so.1: $(addprefix build/stand_in/,driver.o memory.o runtime.o)
	$(CXX) -shared -Wl,-soname,libcuda.so.1 $^ -o $@ -ldl

# The headers of torch's own CUDA version come first. They lack a few, which nvcc has.
build/stand_in/driver.o: $(NATIVE_SOURCES) tests/native/host_grid.h
build/stand_in/%.o: tests/stand_in/%.cpp tests/stand_in/streams.h | $(CUDA_VENV)/installed
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O1 -fPIC -fno-strict-aliasing -ffp-contract=off -Wall -Wextra -Werror -Icsrc -c $< -o $@ \
		-isystem $(CUDA_VENV)/lib/python3*/site-packages/nvidia/cu13/include \
		-isystem $$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/.* INCLUDES="-I\([^"]*\)".*/\1/p')

gpu-wheels:
	$(PYTHON) -m pip download --no-deps --dest .wheels optimum-quanto==0.2.7 diffusers peft importlib_metadata zipp

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED_SOURCES)

# quanto compiles on first use, which tests that run side by side must not all start.
$(VENV)/quanto-compiled: $(VENV)/installed
	$(BIN)/python -c "import torch, optimum.quanto; torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8), 4)"
	touch $@

# Without a GPU, the install would compile the kernels for every architecture. One is enough for the rehearsal.
ifeq ($(shell command -v nvidia-smi),)
$(VENV)/installed: export TORCH_CUDA_ARCH_LIST ?= 9.0
endif
$(VENV)/installed: pyproject.toml setup.py CMakeLists.txt $(wildcard cmake/*) $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# It takes qrepack from the tree, and torch from $(VENV). The other packages are its own, because the newer libraries
# bring some that the pinned ones would use if they found them.
$(PINNED_VENV)/installed: pyproject.toml | $(VENV)/installed
	$(PYTHON) -m venv --clear $(PINNED_VENV)
	ln -s $(addprefix $(abspath $(VENV))/lib/python3*/site-packages/,torch torch-* torchgen functorch) \
		$(PINNED_VENV)/lib/python3*/site-packages
	$(BIN)/python scripts/requirements.py dev > $(PINNED_VENV)/requirements.txt
	$(PINNED_VENV)/bin/python -m pip install --quiet --no-compile $(PINNED) --requirement $(PINNED_VENV)/requirements.txt
	echo $(CURDIR) > $$(echo $(PINNED_VENV)/lib/python3*/site-packages)/qrepack.pth
	touch $@

# The rehearsal's torch, with a quanto of its own, because quanto keeps what it compiled for one torch. Every other
# package, and the native module, are those of $(VENV). Python compiles the few files that it imports.
$(CUDA_VENV)/installed:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile torch==2.14.1
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-deps optimum-quanto==0.2.7
	cd $(CUDA_VENV)/lib/python3*/site-packages && echo $(abspath $(VENV))/lib/$$(basename $$(dirname $$PWD))/site-packages > shared.pth
	touch $@

include scripts/wheels/wheels.mk
