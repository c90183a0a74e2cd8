# The verbs for RDMA. The top Makefile includes this file.

comma        := ,
RDMA_DEVICES := $(wildcard /sys/class/infiniband/*)
RDMA_PATHS   ?= $(if $(wildcard /sys/module/efa/drivers/*/0*),efa,rc$(comma)ud)
RDMA_VM      := $(CURDIR)/tests/rdma/rdma-vm
RDMA_LINKS   := cargo test -p selvedge-packet --test links
RDMA_SUITE    = env SELVEDGE_TEST_RDMA=$(RDMA_PATHS) $(PYTEST) tests/rdma $(ARGS)

.PHONY: test-rdma test-card bench-udp

test-rdma: stage $(TOOLS) $(PEERS) ## The RDMA tests on this machine's device, or else in a Soft-RoCE guest
ifeq ($(RDMA_DEVICES),)
	$(RDMA_LINKS) --config 'target."cfg(unix)".runner=["$(RDMA_VM)"]' -- --ignored
	$(RDMA_VM) --timeout 7200 $(RDMA_SUITE)
	$(RDMA_VM) --timeout 7200 --devices 2 $(RDMA_SUITE) -k 'two_ports or qualifying'
	$(RDMA_VM) --timeout 7200 --loss 2 $(RDMA_SUITE)
else
	$(RDMA_LINKS) -- --ignored
	$(RDMA_SUITE)
endif

test-card: stage $(TOOLS) $(PEERS) ## Every RDMA and fault test, on UDP and the software card
	SELVEDGE_TEST_RDMA=card $(PYTEST) -n 2 tests/rdma $(ARGS)

bench-udp: stage $(TOOLS) $(PEERS) ## Race the udp path against libfabric's udp;ofi_rxd
	PYTHONPATH=tests $(PYTHON) -m rdma.speed
