"""Rules about the source itself."""

from graphlib import CycleError, TopologicalSorter

import pytest

from mutants import BUGS, ROOT
from source.imports import Crate


def order(source):
    return list(TopologicalSorter(Crate(source).graph()).static_order())


@pytest.mark.parametrize("crate", ["protocol/wire", "protocol/engine", "rails/packet", "rails/transport"])
def test_files_do_not_import_each_other_in_circles(crate):
    assert len(order(ROOT / "crates" / crate / "src")) > 5


def test_a_circle_is_found_through_a_reexport(tmp_path):
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use a::A;\n")
    (tmp_path / "a.rs").write_text("use crate::{b::{B as C}};\n")
    (tmp_path / "b.rs").write_text("use crate::A;\n")
    with pytest.raises(CycleError):
        order(tmp_path)


def test_every_mutant_still_has_its_line():
    lost = [
        bug.name
        for bug in BUGS
        if not (file := ROOT / "crates" / bug.file).exists() or file.read_text().count(bug.right) != 1
    ]
    assert lost == []
