"""Keeps the tables of docs/libfabric.md true."""

import re

import pytest

from harness import INCLUDE, ROOT, compile_c
from harness.paths import HEADERS

from .programs import FOLDER, preloaded

PAGE = (ROOT / "docs/libfabric.md").read_text()
CALL_HEADERS = ["fabric", "fi_atomic", "fi_cm", "fi_collective", "fi_domain", "fi_endpoint", "fi_eq", "fi_errno"]
CALL_HEADERS += ["fi_ext", "fi_rma", "fi_tagged"]
# Arithmetic that never enters the library, the steps of fi_import_log, and calls on objects that we never make.
UNLISTED = r"fi_(tc_dscp_\w+|hmem_ze_device|(rx|group|mc)_addr|tag_mpi|import(_fid)?|av_set_(?!user_id)\w+)"


def rows(title):
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


def have_and_lack(title):
    return [{name for row in rows(title) for name in re.findall(r"`(\w+)`", row[column])} for column in (1, 2)]


def words(*files):
    return {word for file in files for word in re.findall(r"\w+", file.read_text())}


def test_every_call_in_the_headers_is_listed():
    text = "".join((INCLUDE / f"rdma/{header}.h").read_text() for header in CALL_HEADERS)
    calls = {
        name for name in re.findall(r"^(?:\w[\w *]*[ *])?(fi_\w+)\(", text, re.M) if not re.fullmatch(UNLISTED, name)
    }
    have, lack = have_and_lack("Calls")
    assert calls | {"fi_fabric2"} == have | lack


@pytest.mark.parametrize("title", ["Calls", "Flags and options"])
def test_a_case_uses_what_we_have_and_is_refused_what_we_lack(title):
    have, lack = have_and_lack(title)
    declined = FOLDER / "declined.c"
    assert have - words(*(file for file in FOLDER.glob("*.c") if file != declined)) == set()
    assert lack - words(declined) == set()


def test_fi_getinfo_grants_exactly_the_listed_capabilities(host, tmp_path):
    have, lack = have_and_lack("Capabilities")
    source = tmp_path / "capabilities.c"
    source.write_text(f"""
        #include "support.h"
        CASE(each_bit)
        {{
            const uint64_t have = {" | ".join(sorted(have))}, lack = {" | ".join(sorted(lack))};
            struct fi_info *info;

            EQUAL(have & lack, 0);
            for (uint64_t bit = 1; bit; bit <<= 1) {{
                int result = fi_getinfo(API, NULL, NULL, 0, hints_for(FI_EP_RDM, bit | FI_SOURCE), &info);

                if (bit != FI_HMEM) /* it depends on the machine */
                    EQUAL(result ? 0 : free_at_end(info)->caps & bit, have & bit);
            }}
        }}
    """)
    host.run(compile_c(source, FOLDER / "support.c", libs=["fabric"], flags=[f"-I{FOLDER}"]), "each_bit")


@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_fi_getinfo_reports_the_listed_limits(host):
    report = host.run(HEADERS / "bin/fi_info", "-v", "-t", "FI_EP_RDM", env=preloaded()).stdout
    assert len(rows("Limits")) > 10
    for attribute, value, _ in rows("Limits"):
        assert f" {attribute.strip('`')}: {value}\n" in report
