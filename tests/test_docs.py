"""The manual's examples run. tests/hub runs the README's, which need a build."""

import re
from pathlib import Path

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

DOCS = Path(__file__).parents[1] / "docs"
#: Pages whose examples need a model or several ranks. They run below, and in tests/across_cards.
ELSEWHERE = "models.md", "across-cards.md"


def blocks(page, language="python"):
    found = re.findall(r"(?s)```(\w*)\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"))
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize("page", sorted(p.name for p in DOCS.glob("*.md") if blocks(p) and p.name not in ELSEWHERE))
def test_examples(page, launches):
    for example in blocks(page):
        launches.clear()
        exec(example, {})
        assert launches


def test_the_patcher_s_example_prints_the_report_shown(capsys):
    config = LlamaConfig(
        vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    (example,), (report,) = blocks("models.md"), blocks("models.md", "")
    exec(example, {"model": LlamaForCausalLM(config)})
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(report.splitlines())


def test_links_lead_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            other = page.parent / link if link else page
            assert other.exists(), f"{page.name} links to {link}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", other.read_text(encoding="utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (page, anchor)
