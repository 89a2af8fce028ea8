"""Write the quantized test checkpoints. Run `python -m make` in the folder above this package."""

import argparse
import importlib
import shutil
import zlib
from pathlib import Path

import torch
import transformers

from . import tokenizer

SAFETENSORS = ("fp8", "modelopt", "compressed", "awq", "gptq")
GGUF = ("gguf", "gguf_hybrid")
FORMATS = (*SAFETENSORS, *GGUF)


def start(folder: Path) -> Path:
    """Empty the folder and seed by its name, so that no checkpoint depends on which others are made."""
    print(folder.name, flush=True)
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--only", nargs="+", metavar="FOLDER", help="make only these of the formats' checkpoints")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source, which has convert_hf_to_gguf.py")
    parser.add_argument("--llama-quantize", type=Path, help="the llama-quantize program")
    args = parser.parse_args()
    if set(GGUF) & set(args.formats) and not (args.llama_cpp and args.llama_quantize):
        parser.error("the GGUF formats need --llama-cpp and --llama-quantize")

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not hasattr(torch.jit, "script"):  # ModelOpt decorates helpers with it on import, but torch has dropped it.
        torch.jit.script = lambda function: function
    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer.write(start(args.out / "tokenizer"))
    for format in args.formats:
        # Imported late, so that a format needs only its own library.
        module = importlib.import_module(f".{format}", __package__)
        tools = () if format in SAFETENSORS else (module.LlamaCpp(args.llama_cpp, args.llama_quantize),)
        for name, fixture in module.FIXTURES.items():
            if args.only and name not in args.only:
                continue
            module.make(start(args.out / name), fixture, *tools)


if __name__ == "__main__":
    main()
