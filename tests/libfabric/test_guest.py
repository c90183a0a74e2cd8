"""Objects in the child of a fork, and under a file-size limit."""

import pytest

from .programs import cases, run_case


@pytest.mark.parametrize("case", cases("forks"))
def test_after_a_fork(host, case):
    run_case(host, case)


@pytest.mark.parametrize("limit", [0, 64])
def test_a_named_address_vector_works_under_a_file_size_limit(host, limit):
    # Output goes to a file, to which the limit must not apply.
    wrapper = ["bash", "-o", "pipefail", "-c", f'prlimit --fsize={limit} "$0" "$1" 2>&1 | cat']
    run_case(host, "processes.a_named_address_vector_is_shared", env={"SELVEDGE_TRANSPORTS": "shm"}, wrapper=wrapper)
