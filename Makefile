PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= [onnx]
BIN := $(VENV)/bin
PACKAGE := pyproject.toml setup.py $(shell find src -path '*/native/*' -o -name '*.h')
SERVICES := .cache/services
SANITIZED := .cache/sanitized
VENDORS := $(patsubst %,.cache/vendors/%/.installed,ddtrace logfire phoenix traceloop)
VLLM := .cache/vllm
FREE_THREADED := $(abspath .cache/python3.14t)
OLD_TORCH := $(abspath .cache/torch2.5)
LLAMA := $(abspath .cache/llama)
LLAMA_PYTHON := PYTHONPATH=$(abspath src) $(LLAMA)/bin/python
TOOLCHAIN := $(abspath .cache/manylinux)
MACHINE := $(shell uname -m)
WHEEL_CC := $(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-
# Not Python's own flags, which may name a folder of this machine. An old glibc has these apart.
WHEEL_LINK := -shared -s -Wl,--no-as-needed -ldl -lpthread -Wl,--as-needed
# One more than the cores, since tests often wait for a server or a child.
WORKERS = $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
PIP_INSTALL := -m pip install --quiet --no-compile
CORE_TESTS := $(addprefix tests/unit/,core runs delivery verdicts pytorch \
    exporters/test_otlp_encoding.py setup/test_stock_providers.py) \
  $(addprefix tests/integration/,onnxruntime openvino litert onert delivery runs/test_signals.py \
    core/test_buffer.py core/test_header.py core/test_native_call.py setup/test_termination.py \
    pytorch/test_layout.py pytorch/test_sizes.py pytorch/test_operators.py pytorch/test_outermost.py)
SANITIZE := -g -O1 -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
# Unoptimised, since compiling these takes far longer than their tests do.
GO_BUILD = GOGC=400 go build -C $1 -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o '$(abspath $@)'
OLDEST := PIP_CONSTRAINT=$(abspath tests/oldest.txt) VENV=.venv-oldest

# Nothing is compiled at install, and each of the tests' many processes would compile it all again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: wheel environments services demo test test-python-core test-services test-vendors test-sanitized test-oldest test-oldest-torch test-free-threaded test-llama test-vllm test-gpu lint bench bench-llama clean

demo: $(VENV)/.package
	$(BIN)/otel-infer demo --verdicts

# Two PyTorch pools that spin on the same cores would slow each other many times over.
test: $(VENV)/.test
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal -m 'not alone and not once'
endif

test-python-core:
	OTEL_INFER_CORE=python $(MAKE) test

test-services: $(VENV)/.test services
	$(BIN)/pytest tests/services $(ARGS)

test-vendors: $(VENV)/.test $(VENDORS)
	$(BIN)/pytest tests/vendors $(ARGS)

test-vllm: $(VLLM)/.installed
	PYTHONPATH=$(abspath src) $(VLLM)/bin/pytest tests/vllm_engine $(ARGS)

# A copy of the package, with its native parts built under AddressSanitizer and UBSan. The hooks
# that are built to crash are left out, since the sanitizer would report that first. It also hides
# the search path by which onert's library finds its backends.
test-sanitized: $(VENV)/.test
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED) && cp -r src/otel_infer $(SANITIZED)
	find $(SANITIZED) -name '*.so' -delete
	OTEL_INFER_REQUIRE_NATIVE=1 CFLAGS='$(SANITIZE)' CXXFLAGS='$(SANITIZE)' $(BIN)/python setup.py --quiet build_ext \
	  --build-lib $(SANITIZED) --build-temp $(SANITIZED)/objects
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	  LD_LIBRARY_PATH=$(wildcard $(abspath $(VENV))/lib/*/site-packages/onert/native/nnfw/backend) \
	  CI=true TBB_ENABLE_SANITIZERS=1 ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$(abspath $(SANITIZED)) \
	  $(BIN)/pytest --capture=sys $(CORE_TESTS) -k 'not another_layout and not test_trial and not test_commands' $(ARGS)

test-oldest:
	$(OLDEST) $(MAKE) test

# From conda-forge, whose build for the CPU is a fraction of the size of the CUDA one. Optimum is
# tested here, since it needs an older transformers.
test-oldest-torch: $(OLD_TORCH)/.package
	CONDA_PREFIX=$(OLD_TORCH) $(OLD_TORCH)/bin/pytest tests/integration/pytorch tests/integration/huggingface tests/optimum $(ARGS)

test-free-threaded: $(FREE_THREADED)/.package
	CI=true $(FREE_THREADED)/bin/pytest --noconftest tests/integration/core/test_free_threading.py $(ARGS)

# Not in CI, which has no GPU. Without one it fails, so that it cannot pass by skipping.
test-gpu: $(VENV)/.torch
	CI=true $(BIN)/pytest tests/gpu $(ARGS)

test-llama: $(VENV)/.package $(LLAMA)/.installed
	$(LLAMA_PYTHON) -m pytest tests/llama $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test $(VENV)/.torch $(VLLM)/.installed $(SERVICES)/prometheus
	$(BIN)/python -m benchmarks $(ARGS)

bench-llama: $(VENV)/.package $(LLAMA)/.installed
	$(LLAMA_PYTHON) -m benchmarks llama

# Built from the source distribution, so nothing that was built in place gets in. auditwheel
# refuses a wheel that needs anything newer than its tag.
wheel: $(VENV)/.wheel $(TOOLCHAIN)/.installed
	rm -rf build/wheel
	OTEL_INFER_REQUIRE_NATIVE=1 CC=$(WHEEL_CC)gcc CXX=$(WHEEL_CC)g++ CPPFLAGS=-g0 \
	  LDSHARED='$(WHEEL_CC)gcc $(WHEEL_LINK)' LDCXXSHARED='$(WHEEL_CC)g++ $(WHEEL_LINK)' \
	  $(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/auditwheel repair --plat manylinux_2_24_$(MACHINE) \
	  --only-plat --wheel-dir dist build/wheel/*.whl

services: $(SERVICES)/otelcol $(SERVICES)/jaeger $(SERVICES)/prometheus $(SERVICES)/traceql/parse.js

environments: $(VENV)/.test $(TOOLCHAIN)/.installed $(VENV)/.torch $(VENDORS) $(OLD_TORCH)/.package $(FREE_THREADED)/.package $(LLAMA)/.installed $(VLLM)/.installed
	$(OLDEST) $(MAKE) .venv-oldest/.test

clean:
	rm -rf $(VENV) .venv-* .cache build dist src/*.egg-info
	find src -name '*.so' -delete

$(VENV)/.pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "otel-infer needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/.package: $(VENV)/.pip $(PACKAGE)
	$(BIN)/python $(PIP_INSTALL) --editable '.$(EXTRAS)'
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.uv: $(VENV)/.%: $(VENV)/.package
	$(BIN)/python $(PIP_INSTALL) --group $*
	touch $@

$(VENV)/.wheel: $(VENV)/.pip pyproject.toml
	$(BIN)/python $(PIP_INSTALL) --group wheel
	touch $@

# The hooks must share the runtimes' libstdc++, and GCC 11 and later ask for too new a one.
# conda's GCC would also write its own folder into each library's search path.
$(TOOLCHAIN)/.installed:
	micromamba create -q -y -p $(TOOLCHAIN) -c conda-forge \
	  $(foreach name,gxx_impl_linux-%=10 sysroot_linux-%=2.17,$(subst %,$(MACHINE:x86_64=64),$(name)))
	sed -i 's|-rpath $(TOOLCHAIN)/lib||g' $(TOOLCHAIN)/lib/gcc/*/*/specs
	touch $@

# With uv, because pip takes minutes to unpack the CUDA build. The tests' limits apply too.
$(VENV)/.torch: $(VENV)/.test | $(VENV)/.uv
	$(BIN)/uv pip install --quiet --python $(VENV) --group test --group torch
	touch $@

# With uv, because pip takes minutes to resolve Traceloop's many packages. The tests supply ours.
$(VENDORS): .cache/vendors/%/.installed: pyproject.toml | $(VENV)/.uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirements pyproject.toml --group $*
	touch $@

# Only what vLLM imports without a GPU, and the PyTorch that uv has fetched for the other tests.
# The tests supply ours from src, where vLLM finds the plugin's entry point in the egg-info.
$(VLLM)/.installed: pyproject.toml | $(VENV)/.uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirements pyproject.toml --group vllm
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps vllm==0.33.0
	touch $@

# PyTorch is named to pip too, which would otherwise upgrade it for another package's sake.
$(OLD_TORCH)/.package: $(PACKAGE)
	test -d $(OLD_TORCH) || micromamba create -q -y -p $(OLD_TORCH) -c conda-forge python=3.11 pytorch-cpu=2.5 pip
	$(OLD_TORCH)/bin/python $(PIP_INSTALL) --editable . pytest pytest-timeout hypothesis trustme \
	  'torch==2.5.*' 'transformers<5' 'sentence-transformers==5.1.*' 'peft<0.18' 'optimum-onnx[onnxruntime]'
	touch $@

# From conda-forge, since PyPI's takes ten minutes to compile. Its Python is of the same version as
# the main one, so that they can share our native parts.
$(LLAMA)/.installed: pyproject.toml | $(VENV)/.uv
	test -d $(LLAMA) || micromamba create -q -y -p $(LLAMA) -c conda-forge llama-cpp-python=0.3.16 \
	  'llama.cpp=*=cpu*' python=$$($(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	$(BIN)/uv pip install --quiet --python $(LLAMA) --requirements pyproject.toml --group llama
	touch $@

# Without grpcio, which has no wheel for it.
$(FREE_THREADED)/.package: $(PACKAGE)
	test -d $(FREE_THREADED) || micromamba create -q -y -p $(FREE_THREADED) -c conda-forge python=3.14 python-freethreading pip
	$(FREE_THREADED)/bin/python $(PIP_INSTALL) --no-deps --editable .
	$(FREE_THREADED)/bin/python $(PIP_INSTALL) --only-binary :all: --no-warn-conflicts opentelemetry-sdk \
	  opentelemetry-exporter-otlp-proto-http click filelock jinja2 msgspec psutil requests rich wrapt pytest pytest-timeout
	touch $@

# Touched, because Go leaves a binary alone if it would come out the same.
$(SERVICES)/otelcol: $(wildcard tests/services/collector/*)
	$(call GO_BUILD,tests/services/collector) .
	touch $@

$(SERVICES)/jaeger: $(wildcard tests/services/jaeger/*)
	$(call GO_BUILD,tests/services/jaeger) github.com/jaegertracing/jaeger/cmd/jaeger
	touch $@

# Those on the PATH, or else Debian's: unpacked, because installing them would start a server.
# Newer releases of Debian have promtool in a package of its own.
$(SERVICES)/prometheus:
	mkdir -p $(@D)/debian
	cd $(@D) && if command -v prometheus && command -v promtool; then \
	  ln -sf "$$(command -v promtool)" "$$(command -v prometheus)" .; \
	else \
	  apt-get download -qq prometheus $$(apt-cache pkgnames promtool) && \
	  for package in *.deb; do dpkg-deb -x $$package debian && rm $$package; done && \
	  mv debian/usr/bin/promtool debian/usr/bin/prometheus .; \
	fi
	rm -r $(@D)/debian

$(SERVICES)/traceql/parse.js: $(wildcard tests/services/traceql/*)
	mkdir -p $(@D) && cp tests/services/traceql/package*.json $(@D)
	cd $(@D) && npm ci --silent --ignore-scripts --no-audit
	cp tests/services/traceql/parse.js $@
