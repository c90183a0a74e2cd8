"""Races under Open MPI between two hosts, on networks that one socket cannot fill."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace

from harness import LAUNCHERS, Sandbox
from harness.networks import capped_flows, several_links
from harness.sandbox import Environment, Word

from .running import Options, program
from .table import Table, race
from .under_mpi import AGAINST_ALL, MPIEXEC, contenders

CASES = "latency-8B bandwidth-1MiB bandwidth-32MiB"


def across(
    title: str, network: Callable[[Sandbox], object], advice: Mapping[str, Environment], rounds: int
) -> list[Table]:
    """Each peer gets the `advice` of its manual. Selvedge gets no setting."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    pin = f'exec taskset --cpu-list $((OMPI_COMM_WORLD_RANK ? {second} : {first})) "$0"'

    def launcher(box: Sandbox) -> list[Word]:
        network(box)
        return [*MPIEXEC, "-n", "2", "--bind-to", "none", *LAUNCHERS["openmpi-ucp"].across(box, 1)]

    field = {
        name: replace(entry, launcher=launcher, env={**entry.env, **advice.get(name, {}), "CASES": CASES})
        for name, entry in contenders(["sh", "-c", pin, program("race", "mpi")], Options("tcp", rounds, {})).items()
    }
    return race(title, field, AGAINST_ALL, rounds)


def rails(options: Options) -> list[Table]:
    """two hosts with links of 2, 4, 1 and 1 Gb/s"""
    rates = ["2gbit", "4gbit", "1gbit", "1gbit"]
    advice = {"UCX": {"UCX_MAX_RNDV_RAILS": 4}}
    return across("Four links, 1 GB/s in all", lambda box: several_links(box, rates), advice, options.rounds)


def cloud(options: Options) -> list[Table]:
    """two hosts with a link of 8 Gb/s that holds each flow to 1 Gb/s"""
    advice = {"Open MPI": {"OMPI_MCA_btl_tcp_links": 8}}
    return across(
        "Capped flows, 1 GB/s in all", lambda box: capped_flows(box, "8gbit", "1gbit"), advice, options.rounds
    )
