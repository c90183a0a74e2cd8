# Builds for aarch64, and tests under emulation. The top Makefile includes this file.

# conda-forge has that target's standard library only for Rust 1.94.
conda.arm := rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0 gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28
ARM       := aarch64-unknown-linux-gnu
ARM_CC    := $(CACHE)/arm/bin/aarch64-conda-linux-gnu-gcc
ARM_FLAGS := --target $(ARM) --ignore-rust-version --workspace
ARM_ROOT  := $(CACHE)/arm/aarch64-conda-linux-gnu/sysroot
EMULATE   := tests/arm/emulate
# These use the udp path, which asks for a route's MTU. qemu 7 does not pass that call on.
ARM_SKIP  := $(addprefix --skip ,udp a_frame_that_breaks a_link_is_not_up_while only_the_full_address only_the_key_opens junk_is)
EXCHANGE  := $(TARGET)/arm/$(ARM)/debug/selvedge test --only default --max-size 300K

.PHONY: test-arm

test-arm: export PATH := $(CACHE)/arm/bin:$(PATH)
test-arm: export CARGO_TARGET_DIR := $(TARGET)/arm
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := $(ARM_CC)
test-arm: export CC_aarch64_unknown_linux_gnu := $(ARM_CC)
test-arm: export RUSTC_WORKSPACE_WRAPPER := $(CURDIR)/tests/arm/rustc
test-arm: export CARGO_PROFILE_DEV_OPT_LEVEL := 1
test-arm: export QEMU_LD_PREFIX := $(ARM_ROOT)
test-arm: export QEMU_SET_ENV = LD_LIBRARY_PATH=$(dir $(shell $(ARM_CC) -print-libgcc-file-name))
test-arm: $(CACHE)/arm/.ready ## Build everything for aarch64, and run the Rust tests and two processes under qemu-user
	cargo build $(ARM_FLAGS)
	HOST_CC=cc CC=$(ARM_CC) $(EMULATE) cargo test $(ARM_FLAGS) --lib --bins --test '*' --no-fail-fast -- $(ARM_SKIP)
	@# Static, because qemu 7 cannot load shared libraries into pages that are larger than the host's.
	cargo rustc --target $(ARM) --ignore-rust-version -p selvedge --bin selvedge -- -C target-feature=+crt-static
	for page in 4096 65536; do for path in shm tcp; do \
	    QEMU_PAGESIZE=$$page SELVEDGE_TRANSPORTS=$$path $(EMULATE) $(EXCHANGE) || exit; \
	done; done
