import json
from xml.etree import ElementTree

import pytest

from ..hub.harness import ROOT, SOURCE, python
from .programs.small import save_model


@pytest.mark.slow
def test_the_example_writes_two_curves_that_fall_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    options = "--model model --steps 4 --batch 1 --length 16 --learning-rate 0.02 --out curves"
    python(ROOT / "examples" / "finetune.py", *options.split(), path=[SOURCE])
    written = json.loads((tmp_path / "curves" / "finetune.json").read_text())
    plain, patched = (written[run]["losses"] for run in ("plain", "patched"))
    assert len(plain) == 4 and plain[-1] < 0.8 * plain[0]
    assert patched == pytest.approx(plain, rel=2**-6) and patched != plain
    assert ElementTree.parse(tmp_path / "curves" / "finetune.svg").getroot().tag.endswith("svg")
