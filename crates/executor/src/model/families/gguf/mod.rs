//! What is particular to the GGUF files of the families with recurrent layers or latent attention.
//!
//! Each module follows what llama.cpp's converter writes, and restates it under the keys of the family's `config.json`.

pub(super) mod deepseek;
pub(super) mod granite;
pub(super) mod lfm2;
pub(super) mod nemotron;
pub(super) mod qwen;
mod restate;
