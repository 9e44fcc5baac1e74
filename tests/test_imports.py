"""No files import each other in a circle, not even inside a function or for type checking alone."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

PACKAGES = ["benchmarks", "labs", "slipway_operator"]


def circle_in(package):
    """The layers' contract rules out a circle that passes through two packages."""
    graph = grimp.build_graph(package, cache_dir=None)
    try:
        TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in graph.modules}).prepare()
    except CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_files_import_each_other_in_a_circle(package):
    assert circle_in(package) == []


def test_a_circle_that_only_the_type_checker_follows_is_found(tmp_path, monkeypatch):
    (tmp_path / "knot").mkdir()
    (tmp_path / "knot/__init__.py").touch()
    (tmp_path / "knot/a.py").write_text("import knot.b\n")
    (tmp_path / "knot/b.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import knot.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(circle_in("knot")) == {"knot.a", "knot.b"}
