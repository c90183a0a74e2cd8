"""Races of one MPI program under one Open MPI, with nothing changed but the library below it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from harness import OPENMPI, staged, upstream
from harness.mpi import NO_SHORTCUTS, OVER_LIBFABRIC, OVER_UCP, mca
from harness.sandbox import Environment, Word

from .running import UPSTREAM, Entry, Options, floor, program
from .table import Table, race

BY_FABRIC, BY_UCP = "Selvedge (libfabric)", "Selvedge (UCP)"
PEERS = ["libfabric", "UCX", "Open MPI"]
AGAINST_ALL = {BY_FABRIC: PEERS, BY_UCP: PEERS}
MPIEXEC: list[Word] = [OPENMPI / "bin/mpiexec", "--allow-run-as-root"]
PAIR = [*MPIEXEC, "-n", "2", "--bind-to", "core"]


def contenders(
    command: Sequence[Word], options: Options, provider: str = "", windows: bool = False
) -> dict[str, Entry]:
    """`provider` is upstream libfabric's, if not the one named after the path."""
    provider = provider or options.path
    local = "sm" if options.path == "shm" else "tcp"
    over_fabric = NO_SHORTCUTS | OVER_LIBFABRIC | ({} if windows else mca(btl="self"))
    over_ucp = NO_SHORTCUTS | OVER_UCP

    def peer(env: Environment, face: str = "") -> Entry:
        return Entry(command, {**UPSTREAM, **env}, upstream(face) if face else None, is_peer=True)

    def ours(env: Environment, face: str) -> Entry:
        return Entry(command, {**env, **options.ours(), "LD_PRELOAD": staged(face)}, staged(face))

    chosen: dict[str, Word] = {"FI_PROVIDER": provider, **mca(opal_common_ofi_provider_include=provider)}
    if provider == "shm":
        chosen["LD_PRELOAD"] = f"{program('local_only', shared=True)}:{upstream('fabric')}"
    return {
        "libfabric": peer({**over_fabric, **chosen}, "fabric"),
        "UCX": peer({**over_ucp, "UCX_TLS": f"{local},self"}, "ucp"),
        "Open MPI": peer(NO_SHORTCUTS | mca(pml="ob1", btl=f"{local},self", osc="rdma")),
        BY_FABRIC: ours(over_fabric, "fabric"),
        BY_UCP: ours(over_ucp, "ucp"),
    }


def two_ranks(options: Options) -> list[Table]:
    """latency, rate and bandwidth under Open MPI"""
    field = {"floor": floor(options), **contenders([*PAIR, program("race", "mpi")], options)}
    return race(f"Open MPI, {options.path}", field, AGAINST_ALL, options.rounds)


def mixed(options: Options) -> list[Table]:
    """odd sizes, touched buffers, both directions, early messages, probes, strides and sums"""
    field = contenders([*PAIR, program("mixed", "mpi")], options)
    return race(f"Mixed traffic, {options.path}", field, AGAINST_ALL, options.rounds)


def one_sided(options: Options) -> list[Table]:
    """put, get and fetch-add in MPI windows, against the library that each interface replaces"""
    # Upstream's tcp has no atomics, and Open MPI refuses tcp;ofi_rxm for windows.
    provider = "shm" if options.path == "shm" else "udp;ofi_rxd"
    field = contenders([*PAIR, program("one_sided", "mpi")], options, provider, windows=True)
    theirs = f"libfabric ({provider})"
    field = {theirs: field.pop("libfabric"), **field}
    return race(f"MPI windows, {options.path}", field, {BY_FABRIC: [theirs], BY_UCP: ["UCX"]}, options.rounds)


def crowd(options: Options) -> list[Table]:
    """all-to-all, allreduce and contended accumulates with 16 ranks on 2 cores"""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    launch = [*MPIEXEC, "-n", "16", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    field = contenders(["taskset", "--cpu-list", cores, *launch, program("collectives", "mpi")], options, "tcp")
    del field["Open MPI"]
    for name in ("UCX", BY_UCP):  # upstream's tcp has no atomics
        field[name] = replace(field[name], command=[*field[name].command, "window"])
    field = {"libfabric (tcp)": field.pop("libfabric"), **field}
    rivals = dict.fromkeys([BY_UCP, BY_FABRIC], ["libfabric (tcp)", "UCX"])
    return race(f"16 ranks on 2 cores, {options.path}", field, rivals, min(options.rounds, 3))
