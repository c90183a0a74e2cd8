"""MPI programs of our own, under Open MPI through both interfaces and under MPICH."""
