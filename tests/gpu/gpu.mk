# The verbs for GPU memory. The top Makefile includes this file.

FAKES     := $(CURDIR)/target/fakes
FAKE_CORE := $(addprefix tests/gpu/fakes/,steps.c memory.c copies.c core.h control.h)

# Only the drivers' headers, which the tests compare our declarations with.
conda.gpu := --no-deps cuda-cudart-dev_linux-64=13.2.75 rocr-runtime=6.3.3
export SELVEDGE_TEST_INCLUDE := $(SELVEDGE_TEST_INCLUDE):$(CACHE)/gpu/include:$(CACHE)/gpu/targets/x86_64-linux/include
test-rust test-programs: $(CACHE)/gpu/.ready

.PHONY: fakes test-gpu bench-gpu

fakes: $(addprefix $(FAKES)/,libcuda.so.1 libze_loader.so.1 libhsa-runtime64.so.1) ## Build fake drivers in target/fakes

$(FAKES)/libcuda.so.1: tests/gpu/fakes/cuda.c
$(FAKES)/libze_loader.so.1: tests/gpu/fakes/ze.c
$(FAKES)/libhsa-runtime64.so.1: tests/gpu/fakes/hsa.c
$(FAKES)/libcuda.so.1 $(FAKES)/libze_loader.so.1 $(FAKES)/libhsa-runtime64.so.1: $(FAKE_CORE)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -g -Wall -Werror -shared -fPIC -fvisibility=hidden -pthread -Wl,-soname,$(@F),-z,nodelete \
	  $(filter %.c,$^) -o $@.$$$$ && mv $@.$$$$ $@

test-gpu: stage $(TOOLS) $(PEERS) $(CACHE)/gpu/.ready ## The whole suite on this machine's real GPUs (ARGS go to pytest)
	SELVEDGE_TEST_GPU=real $(PYTEST) tests/gpu/test_suite.py tests/gpu/test_real_cuda.py $(ARGS)

bench-gpu: stage $(TOOLS) ## Compare 64 MiB messages with the driver's own copy, on real GPUs (ARGS=--help)
	cargo build --profile $(PROFILE) -p selvedge-domain --example copy_speed
	PYTHONPATH=tests $(PYTHON) -m gpu.speed $(BUILT)/examples/copy_speed $(ARGS)

test-programs: fakes
