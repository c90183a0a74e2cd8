# Packages are linked against glibc 2.28, as RHEL 8 has. The top Makefile includes this file.

MACHINE        := $(shell uname -m)
SUBDIR         := $(if $(filter x86_64,$(MACHINE)),64,$(MACHINE))
conda.portable := gcc_impl_linux-$(SUBDIR)=14 sysroot_linux-$(SUBDIR)=2.28
PORTABLE_CC    := $(CACHE)/portable/bin/$(MACHINE)-conda-linux-gnu-gcc
PORTABLE       := $(CURDIR)/target/portable

.PHONY: portable package wheel

portable: $(CACHE)/portable/.ready
	CC=$(PORTABLE_CC) RUSTFLAGS="-C linker=$(PORTABLE_CC)" CARGO_TARGET_DIR=$(PORTABLE)/build \
	  $(MAKE) --no-print-directory install PREFIX=$(PORTABLE)/stage DESTDIR=

package: portable ## Build a tarball, a .deb and an .rpm in target/package
	packaging/build $(PORTABLE)/stage $(CURDIR)/target/package

wheel: portable $(TOOLS) ## Build a wheel for pip in target/package
	WHEEL_FROM=$(PORTABLE)/stage $(PYTHON) -m hatchling build --target wheel --directory target/package
