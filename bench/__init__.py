"""Races Selvedge against UCX, libfabric and Open MPI's own transports. `make bench ARGS=--help` lists the sections."""
