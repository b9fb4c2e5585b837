# Wheels for Linux and Windows, built and tried on an x86-64 Linux machine. docs/install.md says what that needs.
WHEEL_PYTHON ?= 3.11
WINE_TORCH ?= torch==2.9.1
WINE_TESTS ?= tests/weight tests/files tests/save

WHEELS := $(abspath build/wheels/$(WHEEL_PYTHON))
TOOLS := $(WHEELS)/tools
WINDOWS := $(WHEELS)/windows
FATBIN := $(abspath build/wheels/kernels.fatbin)
ABI := $(subst .,,$(WHEEL_PYTHON))
WHEEL_SOURCES := $(shell find csrc cmake qrepack -type f -not -name '*.pyc') CMakeLists.txt setup.py pyproject.toml
CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
IN_TOOLS := env PATH="$(TOOLS)/bin:$$PATH"
CONDA_CXX := $(TOOLS)/bin/x86_64-conda-linux-gnu-g++
# It makes a source archive and builds that, so a file that the archive lacks fails here.
BUILD := $(IN_TOOLS) QREPACK_CUDA=1 QREPACK_FATBIN=$(FATBIN) python -m build --no-isolation
# torch crashes in Wine's own C and C++ runtimes, and its OpenMP aborts on Wine's answers about affinity.
MICROSOFTS_DLLS := ucrtbase,msvcp140,msvcp140_atomic_wait,vcruntime140,vcruntime140_1
# Under Wine, Python cannot start if a standard stream is a file.
PIPED := bash -o pipefail -c ': | "$$@" 2>&1 | cat' piped
# Without winedbg, a crash ends the run instead of waiting for a debugger. Wine 8 only pretends to make symbolic links.
# Windows' sockets refuse the longest timeouts that Linux takes, so the hub's is not inherited.
WINE := env -u PYTHONPATH WINEPREFIX=$(WHEELS)/wine WINEDEBUG=-all KMP_AFFINITY=disabled PYTHONUTF8=1 HF_HUB_DISABLE_SYMLINKS=1 \
	HF_HUB_ETAG_TIMEOUT=600 WINEDLLOVERRIDES='$(MICROSOFTS_DLLS)=n,b;mscoree,mshtml,winedbg.exe=' $(PIPED) wine
WINDOWS_CHECK := $(WINE) $(WINDOWS)/python.exe -I

.PHONY: fatbin wheels test-wheels test-wine lint-workflow

fatbin: $(FATBIN)

wheels: $(WHEELS)/linux-built $(WHEELS)/windows-built

# Each wheel goes into a new environment, and is run where no compiler can be found.
test-wheels: $(WHEELS)/linux-built $(WHEELS)/windows-installed
	$(TOOLS)/bin/python -m venv --clear $(WHEELS)/trial
	$(WHEELS)/trial/bin/pip install --quiet --only-binary :all: '$(TORCH)' dist/qrepack-*-cp$(ABI)-*manylinux*.whl
	env PATH=$(WHEELS)/trial/bin python -I scripts/wheels/check_installed.py
	$(WINDOWS_CHECK) scripts/wheels/check_installed.py

# The tests are copied away from the source tree, so that they import the installed wheel.
test-wine: $(WHEELS)/windows-installed
	rm -rf $(WHEELS)/suite && mkdir $(WHEELS)/suite && cp -r tests pyproject.toml $(WHEELS)/suite
	cd $(WHEELS)/suite && $(WINE) $(WINDOWS)/python.exe -m pytest -q -p tests.no_compiler $(WINE_TESTS)

lint-workflow: $(TOOLS)/created
	$(TOOLS)/bin/actionlint .github/workflows/*.yml
	for system in linux windows macos; do $(TOOLS)/bin/cibuildwheel --print-build-identifiers --platform $$system || exit; done

# CUDA 12's code loads on drivers from 525 on, and the old sysroot keeps newer glibc symbols out.
$(TOOLS)/created:
	$(CREATE) --prefix $(TOOLS) python=$(WHEEL_PYTHON) pip cuda-nvcc=12.9 gxx_linux-64=13 sysroot_linux-64=2.28 actionlint
	$(TOOLS)/bin/pip install --quiet auditwheel build 'cibuildwheel<4' cmake ninja patchelf pybind11 'setuptools>=77' uv
	touch $@

$(WINDOWS)/created:
	$(CREATE) --prefix $(WINDOWS) --platform win-64 python=$(WHEEL_PYTHON)
	touch $@

$(FATBIN): $(filter-out csrc/cpu/%,$(filter csrc/% cmake/%,$(WHEEL_SOURCES))) | $(TOOLS)/created
	$(IN_TOOLS) CUDACXX=nvcc CUDAHOSTCXX=$(CONDA_CXX) TORCH_CUDA_ARCH_LIST=All cmake -DOUTPUT=$@ -P cmake/fatbin.cmake

$(WHEELS)/linux-built: $(FATBIN) $(WHEEL_SOURCES)
	rm -rf $(WHEELS)/linux dist/qrepack-*-cp$(ABI)-*manylinux*.whl
	CXX=$(CONDA_CXX) LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' $(BUILD) --outdir $(WHEELS)/linux
	$(IN_TOOLS) auditwheel repair --strip --plat manylinux_2_28_x86_64 --wheel-dir dist $(WHEELS)/linux/*.whl
	touch $@

$(WHEELS)/windows-built: $(FATBIN) $(WHEEL_SOURCES) scripts/wheels/mingw.cmake $(WINDOWS)/created
	rm -rf $(WHEELS)/mingw dist/qrepack-*-cp$(ABI)-win_amd64.whl
	WINDOWS_PYTHON=$(WINDOWS) WINDOWS_ABI=$(ABI) CMAKE_TOOLCHAIN_FILE=$(abspath scripts/wheels/mingw.cmake) \
		_PYTHON_HOST_PLATFORM=win-amd64 SETUPTOOLS_EXT_SUFFIX=.cp$(ABI)-win_amd64.pyd $(BUILD) --outdir $(WHEELS)/mingw
	mkdir -p dist && cp $(WHEELS)/mingw/*.whl dist
	touch $@

# Unlike pip, uv can resolve requirements for another system.
$(WINDOWS)/filled: pyproject.toml scripts/wheels/process_prng.cpp $(WINDOWS)/created $(TOOLS)/created
	$(IN_TOOLS) uv pip install --quiet --system --python-platform windows --target $(WINDOWS)/Lib/site-packages \
		--only-binary :all: --requirements pyproject.toml '$(WINE_TORCH)' pip pytest hypothesis diffusers peft
	$(MINGW_CXX) -shared -static -o $(WINDOWS)/bcryptprimitives.dll scripts/wheels/process_prng.cpp -lbcrypt
	touch $@

$(WHEELS)/windows-installed: $(WHEELS)/windows-built $(WINDOWS)/filled
	rm -rf $(WINDOWS)/Lib/site-packages/qrepack $(WINDOWS)/Lib/site-packages/qrepack-*
	$(WINDOWS_CHECK) -m pip install --no-index dist/qrepack-*-cp$(ABI)-win_amd64.whl | grep 'Successfully installed qrepack'
	touch $@
