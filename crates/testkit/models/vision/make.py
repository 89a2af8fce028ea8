"""Writes the pictures, the tiny multimodal checkpoints in this folder, and what `transformers` computes with each."""

import shutil
import zlib
from pathlib import Path

import checkpoint
import expected
import pan_and_scan
import pictures
import torch
import transformers
from families import FAMILIES

HERE = Path(__file__).parent
ATTEMPTS = 20


def make(name: str) -> None:
    """Seeds by the name, so that no checkpoint depends on which others are made."""
    torch.manual_seed(zlib.crc32(name.encode()))
    for _ in range(ATTEMPTS):
        shutil.rmtree(HERE / name, ignore_errors=True)
        checkpoint.write(HERE / name, FAMILIES[name]())
        try:
            expected.write(HERE / name)
            return
        except expected.NoClearReply as reason:
            print(f"{name} is drawn again, because {reason}", flush=True)
    raise SystemExit(f"{name} had near ties in all of {ATTEMPTS} draws")


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    pictures.write_all()
    shutil.rmtree(expected.PIXELS, ignore_errors=True)
    expected.PIXELS.mkdir()
    for name in FAMILIES:
        make(name)
    pan_and_scan.write()


if __name__ == "__main__":
    main()
