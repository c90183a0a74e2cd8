# Coverage-guided fuzzing of the parsers. The top Makefile includes this file.

FUZZ         ?= $(basename $(notdir $(wildcard fuzz/src/bin/*.rs)))
FUZZ_SECONDS ?= 600
FUZZ_DIR     := $(TARGET)/fuzz
FUZZ_HOST     = $(shell rustc --print host-tuple)
FUZZ_FLAGS   := --cfg fuzzing -Zsanitizer=address -Cpasses=sancov-module \
                $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
# With a named target, build scripts and macros are left without the sanitizer.
FUZZ_CARGO    = --manifest-path fuzz/Cargo.toml --target-dir $(FUZZ_DIR) --target $(FUZZ_HOST)

.PHONY: fuzz lint-fuzz

fuzz: fuzz/Cargo.lock ## Fuzz each parser under AddressSanitizer (FUZZ="frames ring", FUZZ_SECONDS=600; ARGS go to libFuzzer)
	@# RUSTC_BOOTSTRAP lets a stable compiler use its sanitizer.
	RUSTC_BOOTSTRAP=1 RUSTFLAGS="$(FUZZ_FLAGS)" cargo build $(FUZZ_CARGO) $(addprefix --bin ,$(FUZZ))
	@failed=; for name in $(FUZZ); do \
	    corpus=$(FUZZ_DIR)/corpus/$$name artifacts=$(FUZZ_DIR)/artifacts/$$name; mkdir -p $$corpus $$artifacts; \
	    ASAN_OPTIONS=allocator_may_return_null=1 SELVEDGE_TEST_CORPUS=$$corpus \
	        $(FUZZ_DIR)/$(FUZZ_HOST)/debug/$$name $$corpus -artifact_prefix=$$artifacts/ \
	        -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -timeout=20 -malloc_limit_mb=256 $(ARGS) \
	        || failed="$$failed $$name"; \
	done; [ -z "$$failed" ] || { echo "Findings in$$failed. The inputs are under $(FUZZ_DIR)/artifacts." >&2; exit 1; }

lint-fuzz: fuzz/Cargo.lock ## Formatting and clippy for the fuzzers' own package
	cargo fmt --manifest-path fuzz/Cargo.toml --package selvedge-fuzz --check
	RUSTFLAGS="--cfg fuzzing" cargo clippy --manifest-path fuzz/Cargo.toml --target-dir $(FUZZ_DIR)/lint -- -D warnings

# The fuzzers get the versions that the libraries ship with. Cargo adds libfuzzer-sys.
fuzz/Cargo.lock: Cargo.lock
	cp $< $@
