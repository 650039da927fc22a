"""The docs keep up with the code."""

import re
from pathlib import Path

import pytest

from fxmlir.options import Options
from fxmlir.tools import op_table

ROOT = Path(__file__).parents[1]


def test_op_table_is_current():
    assert (ROOT / "docs/ops.md").read_text() == op_table.markdown() + "\n"


def test_every_option_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(Options.model_fields) <= set(documented)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
