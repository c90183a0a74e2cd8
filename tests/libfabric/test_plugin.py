"""Our cases again, with upstream's library loading the plugin."""

import sysconfig
from pathlib import Path

import pytest

from harness import compile_c, staged, upstream

from .programs import run_case

HOSTS = {
    "2.6": upstream("fabric"),
    "1.17": Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libfabric.so.1"),  # Debian's libfabric1
}
CASES = [
    "discovery.only_our_own_entries_are_listed",
    "messages.every_size_reaches_a_posted_receive",
    "rma.the_target_checks_key_bounds_and_rights",
    "connections.connection_data_goes_both_ways_and_a_receive_may_come_first",
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", HOSTS)
def test_upstream_loads_the_plugin(host, version, case):
    library = HOSTS[version]
    if not library.exists():
        pytest.skip(f"there is no {library}")

    def build(*sources):
        link = ["-Wl,--no-as-needed,--allow-shlib-undefined", str(library)]
        return compile_c(*sources, flags=["-DAPI=FI_VERSION(1,17)", *link])

    env = {"LD_LIBRARY_PATH": library.parent, "FI_PROVIDER_PATH": staged("plugin").parent, "FI_PROVIDER": "selvedge"}
    run_case(host, case, env, build=build)
