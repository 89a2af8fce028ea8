"""Real embedding models and a real reranker against sentence-transformers. Run with `-s` to see the figures."""

import numpy as np
import pytest
from conftest import EMBEDDER, RERANKER, ROOT, post, serving, skip_without_hub

library = pytest.importorskip("sentence_transformers", reason="the comparison with sentence-transformers needs torch")
torch = pytest.importorskip("torch")

ENGLISH = " ".join((ROOT / "LICENSE").read_text().split())
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "",
    "  Spaces,\ttabs and\r\nline ends. ",
    "Où est le café ? Straße, İstanbul, ΟΔΟΣ, e\u0301te\u0301",
    "Сколько людей живёт в Берлине?",
    "柏林有多少人口？東京の人口は約1400万人です。",
    "베를린에는 몇 명이 살고 있나요?",
    "كم عدد سكان برلين؟ כמה אנשים גרים בברלין",
    "बर्लिन में कितने लोग रहते हैं? กรุงเบอร์ลิน",
    "I love it 😍🎉 👨‍👩‍👧‍👦 👍🏽 🇩🇪",
    "A zero\u200bwidth space, a NUL \0, a \ufffd and ﬁne ligatures.",
    'fn main() { println!("{}", a[0] <= b); }',
    "x" * 300,
    *(ENGLISH[start : start + length] for start, length in [(0, 300), (900, 700), (2000, 1100), (0, 9000)]),
]


@pytest.mark.parametrize(
    ("model", "flags", "least"),
    [
        (EMBEDDER, [], 0.9995),
        (EMBEDDER, ["--quantization", "int8"], 0.995),
        ("intfloat/e5-small-v2", [], 0.9995),
        ("intfloat/e5-small-v2", ["--quantization", "int8"], 0.995),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", [], 0.9995),
        ("answerdotai/ModernBERT-base", [], 0.9995),
    ],
)
def test_embeddings(model, flags, least):
    skip_without_hub(model)
    expected = library.SentenceTransformer(model, device="cpu").encode(TEXTS)
    with serving(model, *flags) as url:
        reply = post(f"{url}/v1/embeddings", {"input": TEXTS, "truncate_prompt_tokens": -1})
    got = np.array([item["embedding"] for item in reply["data"]])
    lengths = np.linalg.norm(got, axis=1)
    cosines = (got * expected).sum(axis=1) / lengths / np.linalg.norm(expected, axis=1)
    print(f"\n{model} {flags}: the least cosine is {cosines.min():.7f}")
    assert cosines.min() > least
    assert lengths == pytest.approx(np.linalg.norm(expected, axis=1), rel=1e-3)


def test_scores():
    skip_without_hub(RERANKER)
    pairs = [(query, document) for query in [TEXTS[0], TEXTS[6], TEXTS[7], TEXTS[11], TEXTS[-1]] for document in TEXTS]
    # This model's config asks the library for logits.
    logits = library.CrossEncoder(RERANKER, device="cpu").predict(pairs, convert_to_tensor=True)
    request = {"text_1": [query for query, _ in pairs], "text_2": [text for _, text in pairs], "truncate": True}
    with serving(RERANKER) as url:
        for use_activation, expected in [(True, logits.sigmoid()), (False, logits)]:
            reply = post(f"{url}/v1/score", {**request, "use_activation": use_activation})
            error = (torch.tensor([item["score"] for item in reply["data"]]) - expected).abs().max()
            print(f"\n{RERANKER}: the largest error of a {'score' if use_activation else 'logit'} is {error:.6f}")
            assert error < 0.001
