"""`selvedge.toml` and `ucx.conf`, as people save them."""

import json
import shutil
import sys

import pytest

from harness import staged

TOML = '# Défauts du site\ntransports = ["shm", "tcp"]\nSEND-QUEUE = 77\nstats = true\n\n[rdma]\ndevice = "mlx5_1"\n'
FROM_TOML = {"TRANSPORTS": "shm,tcp", "SEND_QUEUE": "77", "STATS": "on", "RDMA_DEVICE": "mlx5_1"}
PRINT_CONFIG = """
import ctypes, sys
ucp, config = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
assert not ucp.ucp_config_read(None, None, ctypes.byref(config))
ucp.ucp_config_print(config, ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stdout"), b"", 1)
"""
SAVED = {
    "plain": lambda text: text.encode(),
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "latin": lambda text: text.encode("latin-1"),
    "unended": lambda text: text.rstrip().encode(),
}


def in_force(sandbox, tool, **env):
    """The settings that are not defaults, and the complaints."""
    result = sandbox.run(tool, "info", "--json", env=env, check=False)
    given = [it for it in json.loads(result.stdout)["settings"] if it["origin"] != "default"]
    return {it["name"].removeprefix("SELVEDGE_"): it["value"] for it in given}, result.stdout + result.stderr


@pytest.mark.parametrize("saved", SAVED)
def test_selvedge_toml_is_read_however_it_was_saved(sandbox, tool, saved):
    (sandbox.folder / "site.toml").write_bytes(SAVED[saved](TOML))
    assert in_force(sandbox, tool, SELVEDGE_CONFIG="site.toml")[0] == FROM_TOML


def test_the_installations_file_is_found_and_the_environment_wins(sandbox, tool):
    for folder in ("bin", "etc"):
        (sandbox.folder / folder).mkdir()
    (sandbox.folder / "etc/selvedge.toml").write_text(TOML + '[port]\nrange = "100-200"\n')
    env = {"SELVEDGE_SEND_QUEUE": 5, "FI_TCP_PORT_LOW_RANGE": 65000}
    settings, text = in_force(sandbox, shutil.copy(tool, sandbox.folder / "bin"), **env)
    assert settings == FROM_TOML | {"SEND_QUEUE": "5", "PORT_RANGE": "65000-65535"} and "etc/selvedge.toml" in text


@pytest.mark.parametrize(
    ("text", "kept", "complaint"),
    [
        ('stats = true\nkey = "hush\n', {}, "line 2 is not TOML"),
        ("stats = true\ntransprots = 1\n", {"STATS": "on"}, "did you mean SELVEDGE_TRANSPORTS"),
        ("stats = true\nsend_queue = -1\n", {"STATS": "on"}, "send_queue"),
        ("STATS = true\nstats = false\n", {"STATS": "on"}, "set twice"),
        (None, {}, "No such file"),
    ],
)
def test_a_fault_in_it_is_named(sandbox, tool, text, kept, complaint):
    if text:
        (sandbox.folder / "site.toml").write_text(text)
    settings, said = in_force(sandbox, tool, SELVEDGE_CONFIG="site.toml")
    assert settings == kept and "site.toml" in said and complaint in said and "hush" not in said


@pytest.mark.parametrize("saved", SAVED)
def test_ucx_conf_is_read_in_ucxs_order(sandbox, saved):
    (sandbox.folder / "site").mkdir()
    site = "# Défauts\nUCX_TLS=tcp\nUCX_TCP_PORT_RANGE=40000-40009\nUCX_RNDV_THRESH=1k\n"
    site += "[Grace]\nCPU model=Grace\nUCX_IB_SL=3\n"
    (sandbox.folder / "site/ucx.conf").write_bytes(SAVED[saved](site))
    (sandbox.folder / "ucx.conf").write_bytes(SAVED[saved]("UCX_TLS = sm,self\n"))
    env = {"UCX_CONFIG_DIR": "site", "UCX_RNDV_THRESH": "2k"}
    result = sandbox.run(sys.executable, "-c", PRINT_CONFIG, staged("ucp"), env=env)
    wanted = {"UCX_TLS=sm,self", "UCX_TCP_PORT_RANGE=40000-40009", "UCX_RNDV_THRESH=2k", "UCX_IB_SL=0"}
    assert wanted <= set(result.stdout.splitlines()) and "selvedge:" not in result.stderr
