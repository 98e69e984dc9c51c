"""The manual's Python examples run, and their own assertions hold."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["python", "sampling", "logits-processors"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[3] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    source = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert" in source
    if "Grammar" in source:
        pytest.importorskip("llguidance")
    exec(source, names := {})
    names["engine"].close()
