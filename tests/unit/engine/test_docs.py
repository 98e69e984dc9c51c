"""The manual's Python examples run, and their own assertions hold."""

import re
from pathlib import Path

import pytest

from tests.support.tiny import SMOL


@pytest.mark.parametrize("page", ["python", "sampling", "logits-processors", "training", "trl"])
def test_the_examples_run(page, tiny_chat_model, tmp_path, monkeypatch):
    text = (Path(__file__).parents[3] / "docs/reference" / f"{page}.md").read_text(encoding="utf-8")
    source = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert" in source
    if "Grammar" in source:
        pytest.importorskip("llguidance")
    if page in ("training", "trl"):  # e2e/test_training.py trains the real model.
        source = source.replace(SMOL, str(tiny_chat_model))
        monkeypatch.setenv("CI", "1")  # TRL then sends no usage report.
        monkeypatch.chdir(tmp_path)
    exec(source, names := {})
    (names["trainer"].engine if page == "trl" else names["engine"]).close()
