"""Launches MPI programs so that every message goes through one of our faces."""

from dataclasses import dataclass
from pathlib import Path

from .compiler import compile_c
from .paths import MPICH, OPENMPI, staged
from .process import PATIENCE, Process, Result
from .sandbox import Environment, Host, Sandbox, Word, merged


def mca(**parameters: str) -> dict[str, str]:
    return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


@dataclass(frozen=True)
class Launcher:
    packages: Path
    face: str
    settings: Environment

    def compile(self, *sources: Path) -> Path:
        return compile_c(*sources, libs=["mpi"], flags=["-O2"], packages=self.packages)

    def mpiexec(self) -> list[Word]:
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] if self.packages == OPENMPI else []
        return [self.packages / "bin/mpiexec", *flags]

    def environment(self) -> dict[str, Word]:
        # These MPIs carry an RPATH, which only LD_PRELOAD overrides.
        return {**self.settings, "LD_PRELOAD": staged(self.face)}

    def run(
        self, host: Host, ranks: int, *command: Word, env: Environment | None = None, timeout: float = PATIENCE
    ) -> Result:
        return self.start(host, ranks, *command, env=env).wait(timeout)

    def start(self, host: Host, ranks: int, *command: Word, env: Environment | None = None) -> Process:
        return host.spawn(*self.mpiexec(), "-n", ranks, *command, env=merged(self.environment(), env or {}))

    def start_across(
        self, sandbox: Sandbox, ranks_each: int, *command: Word, env: Environment | None = None
    ) -> Process:
        return self.start(sandbox, 2 * ranks_each, *self.across(sandbox, ranks_each), *command, env=env)

    def across(self, sandbox: Sandbox, ranks_each: int) -> list[Word]:
        """The options that put ranks on `sandbox` and `sandbox.remote`, through a stand-in for ssh."""
        sandbox.remote.shell("hostname remote")
        agent = sandbox.folder / "ssh"
        agent.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done; shift\n'
            f'exec nsenter --target={sandbox.remote.holder.inner_pid} --net --uts sh -c "$*"\n'
        )
        agent.chmod(0o755)
        hosts = ",".join(f"{host.address}:{ranks_each}" for host in (sandbox, sandbox.remote))
        if self.packages == OPENMPI:
            flags: list[Word] = ["--prtemca", "plm_ssh_agent", agent, "--prtemca", "prte_if_include", "eth0", "--host"]
        else:
            flags = ["-launcher", "ssh", "-launcher-exec", agent, "-iface", "eth0", "-hosts"]
        return [*flags, hosts]


NO_SHORTCUTS = mca(coll="^sm,han,hcoll,ucc,xhc,acoll")
OVER_LIBFABRIC = mca(pml="cm", mtl="ofi", btl="ofi,self", osc="rdma")
OVER_UCP = mca(pml="ucx", btl="self", osc="ucx", opal_common_ucx_tls="any", opal_common_ucx_devices="any")
LAUNCHERS = {
    "openmpi-fabric": Launcher(OPENMPI, "fabric", NO_SHORTCUTS | OVER_LIBFABRIC),
    "openmpi-ucp": Launcher(OPENMPI, "ucp", NO_SHORTCUTS | OVER_UCP),
    "mpich": Launcher(MPICH, "fabric", {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"}),
    "mpich-ucp": Launcher(MPICH, "ucp", {"MPIR_CVAR_CH4_NETMOD": "ucx", "MPIR_CVAR_NOLOCAL": "1"}),
}
