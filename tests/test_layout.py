import ast

import pytest
from support import ROOT


@pytest.mark.parametrize("folder", ["approximators", "envs"])
def test_subpackages_import_nothing_from_the_rest(folder):
    paths = list((ROOT / folder).glob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1, path
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "nested_q" not in ast.unparse(node), path
