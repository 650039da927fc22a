"""The docs keep up with the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fxmlir
from fxmlir.options import Options
from fxmlir.tools import reference

ROOT = Path(__file__).parents[2]
WITH_EXAMPLES = ("api", "gpu", "numerics", "pipeline", "products", "training")


def test_generated_pages_are_current():
    assert {
        name: (ROOT / "docs" / name).read_text() for name in reference.pages()
    } == reference.pages()


def test_every_option_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(Options.model_fields) <= set(documented)


def test_every_public_name_is_documented():
    first_table = (ROOT / "docs/api.md").read_text().split("\n\n")[1]
    assert all(f"`{name}`" in first_table for name in fxmlir.__all__)


def test_default_pipeline_is_current():
    shipped = (ROOT / "fxmlir/pipeline/default.yaml").read_text()
    assert f"```yaml\n{shipped}```" in (ROOT / "docs/pipeline.md").read_text()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_file_and_its_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_worked_example_shows_the_ops_of_its_dumps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page := "docs/architecture.md")
    listings = re.findall(r"```mlir\n// (\S+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert len(listings) == 6
    op_names = re.compile(r'"([\w.]+)"\(|= ((?:arith|math)\.\w+)').findall
    for file, listing in listings:
        # How many of the passes of `schedule` change something depends on the machine.
        step = min(Path("dumps/graph-000").glob("[0-9][0-9]" + file[2:]))
        dumped = iter(op_names(step.read_text()))
        assert all(name in dumped for name in op_names(listing)), file


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WITH_EXAMPLES)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.hub
def test_the_guide_runs_as_written(tmp_path):
    page = (ROOT / "docs/guide.md").read_text()
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    assert 2 * (len(commands) + len(list(tmp_path.iterdir()))) == page.count("```")
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", "".join(commands)],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"^[1-9]\d* kernels, called \d{3} times", done.stdout, re.MULTILINE)
    answers = "Das Haus ist wunderbar.", "is Paris", "is Rome", "La maison est merveilleuse."
    assert all(answer in done.stdout for answer in answers), done.stdout[-1000:]
    first, last = map(float, re.findall(r"loss went from (\S+) to (\S+)", done.stdout)[0])
    assert last < 0.75 * first
