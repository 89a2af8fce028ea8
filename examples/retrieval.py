"""Answers a question from a folder of Markdown files, with LangChain's clients for OpenAI and Cohere.

Nothing here is particular to Hilt. One server has the chat model, the embedding model and the reranker:

    hilt serve HuggingFaceTB/SmolLM2-360M-Instruct \\
        sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2

    pip install langchain-openai langchain-cohere langchain-text-splitters numpy
    export OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=unused
    export CO_API_URL=http://localhost:8000 COHERE_API_KEY=unused
    python examples/retrieval.py docs "How do I unload a model?"
"""

import argparse
import os
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

# A passage of this many characters fits the 256 tokens of a small embedding model.
PASSAGE_CHARACTERS = 400
CANDIDATES = 20
PASSAGES_IN_PROMPT = 3


def read_passages(folder: Path) -> list[Document]:
    files = sorted(folder.rglob("*.md"))
    documents = [Document(file.read_text("utf-8-sig"), metadata={"source": file.name}) for file in files]
    splitter = RecursiveCharacterTextSplitter(chunk_size=PASSAGE_CHARACTERS, chunk_overlap=0)
    return splitter.split_documents(documents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    args = parser.parse_args()
    passages = read_passages(args.folder)
    if not passages:
        parser.error(f"{args.folder} has no Markdown files with text in them")

    # Without this argument, LangChain sends the token ids of OpenAI's own models in place of the text.
    embeddings = OpenAIEmbeddings(model="text-embedding-3-small", check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_documents(passages, embeddings)
    candidates = store.similarity_search(args.question, k=CANDIDATES)

    reranker = CohereRerank(model="rerank-v3.5", top_n=PASSAGES_IN_PROMPT, base_url=os.environ["CO_API_URL"])
    best = reranker.compress_documents(candidates, args.question)

    context = "\n\n".join(passage.page_content for passage in best)
    chat = ChatOpenAI(model="gpt-4o-mini", temperature=0, max_completion_tokens=200)
    answer = chat.invoke(f"{context}\n\nAnswer from the text above: {args.question}")

    print(answer.text)
    print("\nSources:")
    for passage in best:
        print(f"{passage.metadata['relevance_score']:.3f} {passage.metadata['source']}")


if __name__ == "__main__":
    main()
