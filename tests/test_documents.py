"""The examples of the README, the docs and the notebooks must run."""

import re
import runpy

import markdown
import nbformat
import pytest
import yaml
from nbclient import NotebookClient
from support import ROOT, examples

PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


# test_conformance.py runs the page on writing an approximator.
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and "writing" not in page])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(examples(page), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text(encoding="utf-8")):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if heading:
            assert f"# {heading.replace('-', ' ')}" in path.read_text(encoding="utf-8").lower().replace(
                "-", " "
            )


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_contents_list_every_page_in_the_order_of_the_site(page):
    nav = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    listed = re.findall(r"\| \[.*\]\((?:docs/)?(.*\.md)\) \|", (ROOT / page).read_text(encoding="utf-8"))
    assert ["index.md", *listed] == re.findall(r"[\w-]+\.md", str(nav))


@pytest.mark.parametrize("page", PAGES)
def test_equations_become_mathml(page):
    source = (ROOT / page).read_text(encoding="utf-8")
    hook = runpy.run_path(str(ROOT / "docs/mathml.py"))["on_page_content"]
    built = hook(markdown.markdown(source, extensions=["fenced_code", "tables"]))
    equations = re.findall(r"<math .*?</math>", built, re.DOTALL)
    assert len(equations) == source.count("```math") + source.count("$`")
    # A command that the converter does not know is left as it was typed.
    assert [equation for equation in equations if "\\" in equation] == []


def pictures(notebook):
    return sum(
        "image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_and_are_kept_with_their_pictures(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    kept = pictures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    assert pictures(notebook) == kept > 0
