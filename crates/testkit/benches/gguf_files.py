"""GGUF files in Hilt against llama.cpp, and against the folder that they were made from.

For each file it gives both programs' perplexity, Hilt's memory after loading, and whether the ids are the folder's.
"""

import argparse
import math
import os
import re
import subprocess
from pathlib import Path
from statistics import fmean

from perplexity import CONTEXT, logprobs
from server import post, serving

CHAT = [{"role": "user", "content": "Name 3 colours, s'il vous plaît.\n\n  🙂 <|im_end|>"}]


def ids(url: str, text: str) -> list[list[int]]:
    """The ids of the text as a prompt, and of a chat."""
    tokenize = f"{url}/tokenize"
    return [post(tokenize, {"prompt": text})["tokens"], post(tokenize, {"messages": CHAT})["tokens"]]


def server_bytes() -> int:
    """The resident memory of the server, which is this process's only child."""
    (child,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    resident_pages = int(Path(f"/proc/{child}/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE")


def llama_perplexity(program: str, model: Path, text_file: Path, chunks: int) -> float:
    flags = ["-c", str(CONTEXT), "--chunks", str(chunks), "-t", str(os.cpu_count()), "--no-escape"]
    result = subprocess.run([program, "-m", model, "-f", text_file, *flags], capture_output=True, text=True, check=True)
    (estimate,) = re.findall(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)
    return float(estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("llama_perplexity", help="llama.cpp's program of that name")
    parser.add_argument("text_file", type=Path)
    parser.add_argument("model", help="the hub id or the folder that the files were made from")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=10)
    args = parser.parse_args()

    text = args.text_file.read_text()
    with serving(args.binary, args.model, "", "--backend", "cpu") as url:
        folder_ids = ids(url, text)
    for file in args.files:
        with serving(args.binary, str(file), "", "--backend", "cpu") as url:
            memory = server_bytes()
            has_same_ids = ids(url, text) == folder_ids
            ours = math.exp(-fmean(logprobs(url, text, args.chunks)))
        theirs = llama_perplexity(args.llama_perplexity, file, args.text_file, args.chunks)
        print(
            f"{file.name}: perplexity {ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.2%}); "
            f"{memory / 1e6:.0f} MB of memory for a file of {file.stat().st_size / 1e6:.0f} MB; "
            f"the ids {'are' if has_same_ids else 'ARE NOT'} the folder's",
            flush=True,
        )


if __name__ == "__main__":
    main()
