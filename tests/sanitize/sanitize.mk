# The tests under AddressSanitizer and ThreadSanitizer. The top Makefile includes this file.

# ThreadSanitizer must see the standard library's locks, so that is rebuilt from source.
conda.sanitize := rust=1.95.0 rust-src=1.95.0
SANITIZED_HOST  = $(shell rustc --print host-tuple)
SANITIZED       = $(TARGET)/$(SANITIZER)
RUNTIME         = $(firstword $(wildcard $(CACHE)/sanitize/lib/rustlib/*/lib/librustc*_rt.$(runtime.$(SANITIZER)).a))

runtime.address  := asan
runtime.thread   := tsan
cargo.thread     := -Zbuild-std
crates.address   := --workspace
crates.thread    := -p selvedge -p selvedge-worker -p selvedge-domain
programs.address := tests/libfabric tests/ucp tests/faults tests/gpu tests/rdma
programs.thread  := tests/libfabric tests/ucp -k "thread or queues or signal_is_never_lost"

.PHONY: sanitize sanitize-address sanitize-thread sanitized-rust sanitized-programs

sanitize: sanitize-address sanitize-thread ## The Rust tests and C programs under AddressSanitizer, and the threaded ones under ThreadSanitizer

sanitize-address sanitize-thread:
	@$(MAKE) --no-print-directory sanitized-rust sanitized-programs SANITIZER=$(@:sanitize-%=%)

sanitized-%: export PATH := $(CACHE)/sanitize/bin:$(PATH)
# It lets a stable compiler use its sanitizers.
sanitized-%: export RUSTC_BOOTSTRAP := 1
sanitized-%: export RUSTFLAGS = -Zsanitizer=$(SANITIZER) -Cforce-frame-pointers=yes
sanitized-%: export CARGO_PROFILE_DEV_OPT_LEVEL := 1
sanitized-%: export ASAN_OPTIONS := detect_leaks=1 allocator_may_return_null=1
sanitized-%: export TSAN_OPTIONS := halt_on_error=1 allocator_may_return_null=1
# With a named target, build scripts and macros are left without the sanitizer.
sanitized-%: CARGO_FLAGS = $(cargo.$(SANITIZER)) --target $(SANITIZED_HOST) --target-dir $(SANITIZED)

sanitized-rust: $(CACHE)/sanitize/.ready $(PEERS) $(CACHE)/gpu/.ready
	cargo test $(CARGO_FLAGS) $(crates.$(SANITIZER)) --tests --no-fail-fast

sanitized-programs: $(CACHE)/sanitize/.ready $(TOOLS) $(PEERS) fakes
	cargo build $(CARGO_FLAGS) --workspace
	@$(MAKE) --no-print-directory $(addprefix install-,$(PARTS)) BUILT=$(SANITIZED)/$(SANITIZED_HOST)/debug \
	    PREFIX=$(SANITIZED)/stage DESTDIR=
	@# The C compiler links this in place of its own runtime, which is too old for what rustc generates.
	install -D $(RUNTIME) $(SANITIZED)/stage/runtime/lib$(runtime.$(SANITIZER)).a
	SELVEDGE_TEST_PREFIX=$(SANITIZED)/stage SELVEDGE_TEST_SANITIZER=$(SANITIZER) $(PYTEST) -n 2 $(programs.$(SANITIZER)) $(ARGS)
