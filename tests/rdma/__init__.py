"""UDP and RDMA: on fakes, or on the devices that SELVEDGE_TEST_RDMA names."""
