"""The library as a file, its log, the paths that it takes, and upstream's own programs on it."""

import fnmatch
import json
import re
import subprocess
from pathlib import Path

import pytest

from harness import compile_c, staged, upstream, wait_until
from harness.paths import HEADERS

from .programs import PATHS, preloaded, run_case


def exports(library):
    """Each defined symbol as (version, name). objdump puts a version that is not the default in brackets."""
    table = subprocess.run(["objdump", "-T", library], capture_output=True, text=True, check=True).stdout
    return {tuple(line.split()[-2:]) for line in table.splitlines() if re.match(r"\w+ [gw ].* \.\w", line)}


def dynamic_section(library):
    return subprocess.run(["readelf", "-d", library], capture_output=True, text=True, check=True).stdout


def test_the_exports_are_upstreams():
    theirs = {symbol for symbol in exports(upstream("fabric")) if "FABRIC_" in symbol[0]}
    assert len(theirs) == 36
    assert exports(staged("fabric")) == theirs


def test_each_of_our_patterns_for_rare_code_matches_something():
    script = (Path(__file__).parents[2] / "crates/faces/fabric/rare.ld").read_text()
    symbols = subprocess.run(["nm", "-j", staged("fabric")], capture_output=True, text=True, check=True).stdout.split()
    patterns = re.findall(r"\.text\.(\*(?:selvedge_|fabric)[^ )]*)", script)
    assert len(patterns) > 10 and not [pattern for pattern in patterns if not fnmatch.filter(symbols, pattern)]


def test_the_plugin_exports_one_function():
    assert {name for _, name in exports(staged("plugin"))} == {"fi_prov_ini"}


def test_the_libraries_stay_loaded_and_need_only_the_c_library():
    assert "soname: [libfabric.so.1]" in dynamic_section(staged("fabric"))
    for part in ("fabric", "plugin"):
        section = dynamic_section(staged(part))
        assert "NODELETE" in section
        assert {*re.findall(r"Shared library: \[(lib\w+)", section)} <= {"libc", "libm", "libgcc_s"}


def test_the_log_names_the_hint_that_ruled_us_out(host):
    log = run_case(host, "discovery.an_inject_size_that_is_too_large", env={"FI_LOG_LEVEL": "info"}).stderr
    assert "tx_attr->inject_size 5000 is above 4096" in log


def test_only_intel_mpi_is_not_shown_rma_unless_its_user_asks(host, tmp_path):
    def sees_rma(symbol, **env):
        source = tmp_path / f"{symbol}.c"
        source.write_text(f"int {symbol};")
        mpi = compile_c(source, flags=["-shared", "-fPIC", "-Wl,-soname,libmpi.so.12"])
        return "FI_RMA" in run_case(host, "discovery.a_survey_with_version_zero", {"LD_PRELOAD": mpi, **env}).stdout

    assert sees_rma("MPI_Init")
    assert not sees_rma("I_MPI_Check_image_status")
    assert sees_rma("I_MPI_Check_image_status", MPIR_CVAR_CH4_OFI_ENABLE_RMA="1")


def test_a_bad_setting_gets_one_line(host):
    result = run_case(host, "messages.without_directed_receives_the_source_is_ignored", {"SELVEDGE_TRANSPORTS": "ib"})
    assert len(result.stderr.splitlines()) == 1
    assert "SELVEDGE_TRANSPORTS" in result.stderr


@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_fi_tcp_iface_limits_the_interfaces(host):
    listing = host.run(HEADERS / "bin/fi_info", "-t", "FI_EP_MSG", env={**preloaded(), "FI_TCP_IFACE": "lo"}).stdout
    assert "domain: lo" in listing
    assert "eth0" not in listing


@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_upstreams_fi_info(host):
    def fi_info(*arguments):
        return host.run(HEADERS / "bin/fi_info", *arguments, env=preloaded()).stdout

    assert fi_info("-l").split()[0] == "selvedge:"
    assert {*re.findall(r"provider: (.*)", fi_info())} == {"selvedge"}
    assert "prov_name: tcp" in fi_info("-v", "-p", "tcp", "-c", "FI_TAGGED|FI_ATOMIC", "-t", "FI_EP_RDM")
    assert "SELVEDGE_TRANSPORTS" in fi_info("-e")


@pytest.mark.parametrize("endpoint", ["rdm", "msg", "dgram"])
@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_upstreams_fi_pingpong(sandbox, endpoint):
    command = [HEADERS / "bin/fi_pingpong", "-p", "selvedge", "-e", endpoint, "-c", "-I", "10", "-S", "4096"]
    server = sandbox.spawn(*command, "-B", "7000", env=preloaded())
    wait_until(lambda: ":7000 " in sandbox.shell("ss -ltn"), "the server to listen")
    assert re.search(r"^4k +10 +=10 ", sandbox.run(*command, "-P", "7000", "10.77.0.1", env=preloaded()).stdout, re.M)
    server.wait()


@pytest.mark.parametrize("addresses", ["full", "socket"])
@pytest.mark.parametrize("path", [*PATHS, "all"])
def test_traffic_takes_the_allowed_path_and_shared_memory_by_default(host, tmp_path, path, addresses):
    env = {"SELVEDGE_TRANSPORTS": path, "SELVEDGE_STATS_DIR": tmp_path}
    run_case(host, f"processes.ping_pong_with_{addresses}_addresses", env)
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert len(reports) == 2
    for report in reports:
        assert set(report["paths"]) == {"tcp" if path == "tcp" else "shm"}
