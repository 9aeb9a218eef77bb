# Short names for the usual tasks. Building needs a C compiler and CMake; the other targets fetch what they need
# into .tools/.

BUILD ?= build
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV ?= .tools/venv
BIN := $(VENV)/bin
CUDA_PACKAGE := $(abspath $(VENV))/lib/*/site-packages/nvidia/cu13
C_FILES = $(shell find cli examples include ort python src tests tools util web -name '*.[ch]' -o -name '*.cpp')
PYTEST = TERCEL_BUILD=$(BUILD) PATH="$$(echo $(CUDA_PACKAGE))/bin:$$PATH" $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(PYTEST_FLAGS)
WINDOWS_ONLY := plugin_host.c
MAKEFLAGS += --no-print-directory

.PHONY: all web plugin demo test test-full test-tools test-configure test-build bench lint format install release clean

all:
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target products

plugin: fetch-onnxruntime all

# Where a tool cannot be fetched, make says so and goes on. The tests that need it are then skipped and counted.
fetch-%: $(VENV)/conda.stamp
	-@$(BIN)/python tools/fetch_conda.py $* .tools/$*

web: export PATH := $(abspath .tools/emscripten/bin):$(PATH)
web:
	@command -v emcmake >/dev/null || $(MAKE) fetch-emscripten
	env emcmake cmake -S web -B $(BUILD)/web $(filter -DTERCEL_WERROR%,$(CMAKE_FLAGS))
	cmake --build $(BUILD)/web --parallel $(JOBS)
	cd $(BUILD)/web && npm pack --offline --silent ./package

demo: all
	@$(BUILD)/digits examples/digits.onnx examples/digits.txt
	@echo
	@$(BUILD)/tercel bench examples/digits.onnx --shape batch=1

test-configure: $(VENV)/test.stamp fetch-onnxruntime
	CUDA_HOME=$$(echo $(CUDA_PACKAGE)) cmake -S . -B $(BUILD) -DTERCEL_TESTS=ON $(CMAKE_FLAGS)

test-build: test-configure
	cmake --build $(BUILD) --parallel $(JOBS)

test-tools: $(VENV)/test.stamp .tools/oldest $(addprefix fetch-,onnxruntime mingw vulkan webgpu emscripten)
	@$(BIN)/python -m zoo.onnx_cases >/dev/null

test: test-build test-tools
	@$(PYTEST)

test-full: test-build test-tools $(VENV)/full.stamp $(VENV)/release.stamp fetch-manylinux $(addprefix .tools/,genai programs optimum)
	@$(PYTEST) --full

bench: all $(VENV)/full.stamp
	$(BIN)/python -m bench run --tercel $(BUILD)/tercel $(BENCH_FLAGS)

lint: test-configure $(VENV)/lint.stamp fetch-vulkan fetch-webgpu
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python tools/check_layout.py
	cmake --build $(BUILD) --target tercel_compat_table
	find cli examples ort python src tests tools util web -name '*.c' ! -name $(WINDOWS_ONLY) | xargs -P $(JOBS) -n 8 $(BIN)/clang-tidy -p $(BUILD) --quiet \
	  $(addprefix --extra-arg=-I$(CURDIR)/,. cli include src util .tools/vulkan/include .tools/webgpu/include)

format: $(VENV)/lint.stamp
	@$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff format

install: all
	cmake --install $(BUILD)

release: $(VENV)/release.stamp $(addprefix fetch-,onnxruntime manylinux mingw emscripten)
	$(BIN)/python tools/release.py dist

clean:
	rm -rf $(BUILD)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

.tools/oldest .tools/genai .tools/programs .tools/optimum: .tools/%: tools/requirements/%.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --upgrade --no-deps --target $@ --requirement $<
	@touch $@

$(VENV)/%.stamp: tools/requirements/%.txt tools/requirements/test.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

.PRECIOUS: $(VENV)/%.stamp
.NOTPARALLEL:
