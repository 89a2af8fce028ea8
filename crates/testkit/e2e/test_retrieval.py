"""One server with a real chat model, embedding model and reranker, under the official clients and LangChain."""

import os
import subprocess
import sys

import cohere
import numpy as np
import openai
import pytest
from conftest import EMBEDDER, MODEL, RERANKER, ROOT, serving, skip_without_hub

NOTES = {
    "bakery.md": "The bakery on Mill Street opens at six. Its rye bread is baked on Tuesdays and Fridays.",
    "ferry.md": "The ferry to the island leaves from pier nine. Bicycles travel free, and dogs need a lead.",
    "ferry-history.md": "The first ferry to the island was a rowing boat. A steamer replaced it in 1902.",
    "library.md": "The library lends up to twelve books at a time. It is closed on Mondays.",
    "lighthouse.md": "The lighthouse keeper's cat is called Biscuit. The lamp can be seen from twenty miles away.",
}


@pytest.fixture(scope="module")
def url():
    for model in [EMBEDDER, RERANKER]:
        skip_without_hub(model)
    with serving(MODEL, EMBEDDER, RERANKER) as url:
        yield url


def test_the_langchain_example_answers_from_the_right_file(url, tmp_path):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "x", "CO_API_URL": url, "COHERE_API_KEY": "x"}
    command = [sys.executable, ROOT / "examples/retrieval.py", tmp_path, "What is the lighthouse keeper's cat called?"]
    output = subprocess.check_output(command, env={**os.environ, **variables}, text=True)
    answer, sources = output.split("Sources:")
    best_score, best_file = sources.split()[:2]
    assert "Biscuit" in answer
    assert best_file == "lighthouse.md" and float(best_score) > 0.9


def test_openais_client_reads_both_encodings(url):
    texts = ["A man is eating food.", "A man is eating a piece of bread.", "Un singe joue de la batterie 🥁"]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        assert [model.id for model in client.models.list()][1:] == [EMBEDDER, RERANKER]
        # Unless it is told otherwise, the client asks for base64.
        replies = [
            client.embeddings.create(model=EMBEDDER, input=texts, **options)
            for options in [{}, {"encoding_format": "float"}]
        ]
        with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
            client.embeddings.create(model=EMBEDDER, input="word " * 255)
    decoded, floats = (np.array([item.embedding for item in reply.data], np.float32) for reply in replies)
    assert decoded.shape == (3, 384) and (decoded == floats).all()
    assert floats[0] @ floats[1] > 0.7 > 0.2 > floats[0] @ floats[2]


@pytest.mark.parametrize("make_client", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_rerank(url, make_client):
    client = make_client(api_key="unused", base_url=url)
    reply = client.rerank(
        model=RERANKER, query="Where does the ferry leave from?", documents=[*NOTES.values()], top_n=2
    )
    assert [result.index for result in reply.results] == [1, 2]
    assert reply.results[0].relevance_score > 0.9 > reply.results[1].relevance_score
