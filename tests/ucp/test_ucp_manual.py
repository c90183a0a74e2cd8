"""Keeps docs/ucp.md, the library's exports, UCX's headers and the C cases in agreement."""

import re
import subprocess
from pathlib import Path

from harness import OPENMPI, ROOT, staged

MANUAL = (ROOT / "docs/ucp.md").read_text()
CASES = "".join(path.read_text() for path in sorted((Path(__file__).parent / "cases").glob("*.c")))
UNDECLARED = {"ucp_device_init", "ucp_device_cleanup", "ucs_status_string", "ucs_log_dispatch"}


def headers():
    names = ["ucp.h", "ucp_compat.h", "ucp_def.h", "device/ucp_host.h"]
    text = "".join((OPENMPI / "include/ucp/api" / name).read_text() for name in names)
    return re.sub(r"/\*.*?\*/", "", text, flags=re.S)


def declared_functions():
    return set(re.findall(r"^(?!static|typedef|#)(?:\w[\w ]*[ *])?(ucp_\w+)\s*\(", headers(), re.M))


def declared_constants():
    bodies = re.findall(r"enum[^{;()]*\{(.*?)\}", headers(), re.S)
    return {name for body in bodies for name in re.findall(r"(?:^|,)\s*(UCP_\w+)", body)}


def named_in(text):
    return set(re.findall(r"\b(?:ucp|UCP)_\w+", text))


def section(title):
    return MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0]


def binutils(*command):
    return subprocess.run([*command, staged("ucp")], capture_output=True, text=True, check=True).stdout


def test_the_library_exports_the_public_functions_and_nothing_else():
    exported = {line.split()[-1] for line in binutils("nm", "--dynamic", "--defined-only").splitlines()}
    assert exported == declared_functions() | UNDECLARED
    assert len(declared_functions()) == 120


def test_the_library_stands_alone_under_upstreams_name():
    dynamic = binutils("readelf", "--dynamic")
    assert "[libucp.so.0]" in dynamic and "NODELETE" in dynamic
    assert not re.search(r"NEEDED.*(libuc|libfabric)", dynamic)


def test_the_manual_lists_every_function_and_flag():
    # Fields are covered by one sentence, and the others only delimit their enumerations.
    flags = {name for name in declared_constants() if not re.search(r"_FIELD_|_LAST$|_SHIFT$|_CLASS_MASK$", name)}
    listed = named_in(section("Functions") + section("Flags") + section("What is missing"))
    assert declared_functions() | flags <= listed
    assert listed <= declared_functions() | declared_constants()


def test_every_function_is_called_by_a_case():
    called = set(re.findall(r"\b(ucp_\w+)\(", CASES))
    assert declared_functions() <= called


def test_what_the_manual_calls_missing_is_what_a_case_sees_refused():
    refused = named_in(" ".join(re.findall(r"/\* lacks (.*) \*/", CASES)))
    assert named_in(section("What is missing")) == refused
    assert not refused & named_in(section("Functions") + section("Flags"))
