//! Fuzz targets for a GGUF file's header and the tokenizer that is built from it.

use std::io::Cursor;

use hilt_executor::gguf::Header;

use super::{named_tokens, stop_tokens};
use crate::text::Tokenizer;

/// The kinds of tokenizer.
const MODELS: [&str; 3] = ["gpt2", "llama", "gemma4"];

/// No file causes a panic, and the tensors of one that is accepted lie inside it without overlapping.
///
/// The input is tried as a file. Since few inputs get past the magic, it is also read as edits to a valid file.
pub fn gguf_files(input: &[u8]) {
    check(input);
    let Some((&[kind, count], edits)) = input.split_first_chunk() else { return };
    let mut file = valid_file(MODELS[usize::from(kind) % MODELS.len()]);
    let (edits, _) = edits.as_chunks();
    for &[high, low, byte] in edits.iter().take(usize::from(count)) {
        let position = usize::from(u16::from_be_bytes([high, low])) % file.len();
        file[position] = byte;
    }
    check(&file);
    check(&file[..file.len() * usize::from(kind) / 256]);
}

/// Gives whether the file was accepted, tokenizer and all.
fn check(file: &[u8]) -> bool {
    let Ok(Header { metadata, tensors }) = Header::parse(Cursor::new(file), file.len() as u64) else { return false };
    let mut is_taken = vec![false; file.len()];
    for tensor in tensors.values() {
        let values: usize = tensor.shape.iter().product();
        assert_eq!(values / tensor.ggml_type.block_values * tensor.ggml_type.block_bytes, tensor.len);
        let bytes = &mut is_taken[tensor.start as usize..][..tensor.len];
        assert!(!bytes.contains(&true));
        bytes.fill(true);
    }
    for key in metadata.keys() {
        let _ = (metadata.json(key), metadata.string(key), metadata.integer(key), metadata.float(key));
        if let Ok(Some(strings)) = metadata.strings(key) {
            assert_eq!(Some(strings.len()), metadata.array_len(key));
        }
    }

    let _ = (named_tokens(&metadata), stop_tokens(&metadata));
    let Ok(tokenizer) = Tokenizer::from_gguf(&metadata, &[]) else { return false };
    let mut ids = tokenizer.encode("ab <s>aab é<t>").unwrap_or_default();
    tokenizer.add_special_tokens(&mut ids);
    let token_count = metadata.array_len("tokenizer.ggml.tokens");
    assert!(ids.iter().all(|&id| Some(id as usize) < token_count));
    true
}

/// A small file with a key of each kind, and two tensors. `model` is the kind of its tokenizer.
fn valid_file(model: &str) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let scalar = |type_id: u32, bytes: &[u8]| [&type_id.to_le_bytes(), bytes].concat();
    let array = |type_id: u32, items: &[Vec<u8>]| {
        scalar(9, &scalar(type_id, &[&(items.len() as u64).to_le_bytes(), &items.concat()[..]].concat()))
    };
    let tensor = |name: &str, row_values: u64, type_id: u32, offset: u64| {
        let shape = [row_values, 2].map(u64::to_le_bytes).concat();
        [string(name), scalar(2, &shape), scalar(type_id, &offset.to_le_bytes())].concat()
    };

    let merges_or_scores = match model {
        "gpt2" | "gemma4" => ("tokenizer.ggml.merges", array(8, &["a b", "a ab"].map(string))),
        _ => (
            "tokenizer.ggml.scores",
            array(6, &[0_f32, 0., 0., -1., -2., -3., -4., 0.].map(|x| x.to_le_bytes().into())),
        ),
    };
    let keys = [
        ("general.alignment", scalar(4, &8_u32.to_le_bytes())),
        ("tokenizer.ggml.model", scalar(8, &string(model))),
        ("tokenizer.ggml.pre", scalar(8, &string("gpt-2"))),
        ("tokenizer.ggml.tokens", array(8, &["<u>", "<s>", "<t>", "a", "b", "ab", "aab", "[PAD7]"].map(string))),
        ("tokenizer.ggml.token_type", array(1, &[2, 3, 4, 1, 1, 1, 1, 5].map(|type_id| vec![type_id]))),
        merges_or_scores,
        ("tokenizer.ggml.bos_token_id", scalar(0, &[1])),
        ("tokenizer.ggml.add_bos_token", scalar(7, &[1])),
    ];

    let counts = [2, keys.len() as u64].map(u64::to_le_bytes).concat();
    let mut file = [b"GGUF", &scalar(3, &counts)[..]].concat();
    for (key, value) in keys {
        file.extend([string(key), value].concat());
    }
    file.extend([tensor("f32", 1, 0, 0), tensor("q4_0", 32, 2, 8)].concat());
    file.resize(file.len().next_multiple_of(8) + 8 + 36, 0);
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_that_is_edited_is_valid_only_if_it_is_whole() {
        for file in MODELS.map(valid_file) {
            assert!(check(&file));
            assert!((0..file.len()).all(|len| !check(&file[..len])));
        }
    }
}
