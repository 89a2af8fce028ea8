"""XGrammar, which defines structural tags, gives the verdicts that `tests/structural_tags.rs` expects of Hilt."""

import json

import pytest
from conftest import ROOT

xgrammar = pytest.importorskip("xgrammar", reason="it needs torch; see HILT_CI_TORCH")

CASES = json.loads((ROOT / "crates/testkit/tests/structural_tags.json").read_text())


def grammar_of(tag):
    if "format" in tag:
        return xgrammar.Grammar.from_structural_tag({"type": "structural_tag", **tag})
    items = [xgrammar.StructuralTagItem(**structure) for structure in tag["structures"]]
    return xgrammar.Grammar.from_structural_tag(items, tag["triggers"])


@pytest.mark.parametrize("case", CASES)
def test_xgrammar_agrees(case):
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_grammar(grammar_of(case["tag"]))

    def allows(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    assert [text for text in case["allows"] + case["refuses"] if allows(text)] == case["allows"]
