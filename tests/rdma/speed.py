"""Races the udp path against upstream libfabric's reliable UDP, under one Open MPI, on an otherwise idle machine."""

from bench.running import Options, program
from bench.table import race
from bench.under_mpi import BY_FABRIC, PAIR, contenders

THEIRS = "udp;ofi_rxd"

if __name__ == "__main__":
    options = Options("udp", 3, {})
    field = contenders([*PAIR, program("race", "mpi")], options, THEIRS)
    pair = {THEIRS: field["libfabric"], BY_FABRIC: field[BY_FABRIC]}
    print(*race("Open MPI, udp", pair, {BY_FABRIC: [THEIRS]}, options.rounds), sep="\n\n")
