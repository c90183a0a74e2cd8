.PHONY: package

package: stage ## Build a .deb and a tarball in target/package
	packaging/build $(STAGE) $(CURDIR)/target/package
