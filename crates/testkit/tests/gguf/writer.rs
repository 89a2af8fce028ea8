//! Writes GGUF files, including those that no real tool would write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hilt_testkit::tiny_model;

use crate::support::read_json;

pub(crate) const NORMAL: i32 = 1;
pub(crate) const UNKNOWN: i32 = 2;
pub(crate) const CONTROL: i32 = 3;
pub(crate) const USER_DEFINED: i32 = 4;
pub(crate) const UNUSED: i32 = 5;
pub(crate) const BYTE: i32 = 6;
/// The rows of the embedding. The ids past the tokenizer's are padding.
pub(crate) const VOCAB_SIZE: usize = 1024;

const ALIGNMENT: usize = 32;

/// What can be the value of a key.
pub(crate) trait Field {
    const TYPE_ID: u32;
    fn bytes(&self) -> Vec<u8>;
}

macro_rules! number_fields {
    ($($number:ty = $id:literal),*) => {$(
        impl Field for $number {
            const TYPE_ID: u32 = $id;
            fn bytes(&self) -> Vec<u8> {
                self.to_le_bytes().into()
            }
        }
    )*};
}
number_fields!(u8 = 0, i8 = 1, u16 = 2, i16 = 3, u32 = 4, i32 = 5, f32 = 6, u64 = 10, i64 = 11, f64 = 12);

impl Field for bool {
    const TYPE_ID: u32 = 7;
    fn bytes(&self) -> Vec<u8> {
        vec![u8::from(*self)]
    }
}

impl Field for &str {
    const TYPE_ID: u32 = 8;
    fn bytes(&self) -> Vec<u8> {
        [&(self.len() as u64).to_le_bytes(), self.as_bytes()].concat()
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE_ID: u32 = 9;
    fn bytes(&self) -> Vec<u8> {
        [T::TYPE_ID.bytes(), (self.len() as u64).bytes(), self.iter().flat_map(T::bytes).collect()].concat()
    }
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    /// Outermost first.
    pub(crate) shape: Vec<u64>,
    pub(crate) type_id: u32,
    pub(crate) data: Vec<u8>,
    /// An offset to declare in place of the true one.
    pub(crate) offset: Option<u64>,
}

impl Tensor {
    /// A tensor of type F32 whose values are all one.
    pub(crate) fn ones(name: &str, shape: &[u64]) -> Self {
        let data = 1_f32.bytes().repeat(shape.iter().product::<u64>() as usize);
        Self { name: name.into(), shape: shape.into(), type_id: 0, data, offset: None }
    }
}

#[derive(Clone, Default)]
pub(crate) struct GgufFile {
    /// Each value is behind its type's id.
    keys: BTreeMap<String, Vec<u8>>,
    pub(crate) tensors: Vec<Tensor>,
}

impl GgufFile {
    /// A Llama of one layer, with the vocabulary, merges and template of a tiny model. `added` tokens follow its own.
    pub(crate) fn llama(tokenizer: &str, added: &[(&str, i32)]) -> Self {
        let folder = tiny_model(tokenizer);
        let spec = read_json(&folder.join("tokenizer.json"));
        let mut tokens = BTreeMap::new();
        for (text, id) in spec["model"]["vocab"].as_object().unwrap() {
            tokens.insert(id.as_u64(), (text.as_str(), NORMAL));
        }
        for token in spec["added_tokens"].as_array().unwrap() {
            tokens.insert(token["id"].as_u64(), (token["content"].as_str().unwrap(), CONTROL));
        }
        let tokens = Vec::from_iter(tokens.into_values().chain(added.iter().copied()));
        let merges = spec["model"]["merges"].as_array().unwrap().iter();
        let merges = Vec::from_iter(merges.map(|pair| [0, 1].map(|side| pair[side].as_str().unwrap()).join(" ")));
        let config = read_json(&folder.join("tokenizer_config.json"));
        let eos = tokens.iter().position(|(text, _)| config["eos_token"] == *text).unwrap();
        Self::llama_with_tokens(&tokens)
            .with("tokenizer.ggml.model", "gpt2")
            .with("tokenizer.ggml.pre", "dbrx")
            .with("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)))
            .with("tokenizer.ggml.eos_token_id", eos as u32)
            .with("tokenizer.chat_template", config["chat_template"].as_str().unwrap_or_default())
    }

    /// The same model with these tokens, and with no other key for its tokenizer.
    pub(crate) fn llama_with_tokens(tokens: &[(&str, i32)]) -> Self {
        let padding = Vec::from_iter((tokens.len()..VOCAB_SIZE).map(|id| format!("[PAD{id}]")));
        let padding = padding.iter().map(|text| (text.as_str(), UNUSED));
        let (texts, types): (Vec<&str>, Vec<i32>) = tokens.iter().copied().chain(padding).unzip();

        let mut tensors = vec![Tensor::ones("token_embd.weight", &[VOCAB_SIZE as u64, 64])];
        for norm in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            tensors.push(Tensor::ones(&format!("{norm}.weight"), &[64]));
        }
        for matrix in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] {
            tensors.push(Tensor::ones(&format!("blk.0.{matrix}.weight"), &[64, 64]));
        }
        Self { keys: BTreeMap::new(), tensors }
            .with("general.architecture", "llama")
            .with("llama.block_count", 1_u32)
            .with("llama.context_length", 2048_u32)
            .with("llama.embedding_length", 64_u32)
            .with("llama.feed_forward_length", 64_u32)
            .with("llama.attention.head_count", 1_u32)
            .with("llama.attention.head_count_kv", 1_u32)
            .with("llama.attention.layer_norm_rms_epsilon", 1e-5_f32)
            .with("llama.rope.freq_base", 10_000_f32)
            .with("llama.rope.dimension_count", 64_u32)
            .with("llama.vocab_size", VOCAB_SIZE as u32)
            .with("tokenizer.ggml.tokens", texts)
            .with("tokenizer.ggml.token_type", types)
    }

    pub(crate) fn with<T: Field>(mut self, key: &str, value: T) -> Self {
        self.keys.insert(key.into(), [T::TYPE_ID.bytes(), value.bytes()].concat());
        self
    }

    pub(crate) fn without(mut self, key: &str) -> Self {
        self.keys.remove(key).unwrap();
        self
    }

    pub(crate) fn with_tensor(mut self, tensor: Tensor) -> Self {
        self.tensors.push(tensor);
        self
    }

    /// The parts as `llama-gguf-split` writes them, each with its file's name.
    pub(crate) fn split(&self, name: &str, count: usize) -> Vec<(String, Self)> {
        let chunks = self.tensors.chunks(self.tensors.len().div_ceil(count));
        let part = |(index, tensors): (usize, &[Tensor])| {
            let keys = if index == 0 { self.keys.clone() } else { BTreeMap::new() };
            let part = Self { keys, tensors: tensors.into() }
                .with("split.no", index as u16)
                .with("split.count", count as u16)
                .with("split.tensors.count", self.tensors.len() as i32);
            (format!("{name}-{:05}-of-{count:05}.gguf", index + 1), part)
        };
        chunks.enumerate().map(part).collect()
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut file = [b"GGUF".into(), 3_u32.bytes()].concat();
        file.extend([self.tensors.len(), self.keys.len()].iter().flat_map(|&count| (count as u64).bytes()));
        for (key, value) in &self.keys {
            file.extend(Field::bytes(&key.as_str()));
            file.extend(value);
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
            file.extend(Field::bytes(&tensor.name.as_str()));
            file.extend((tensor.shape.len() as u32).bytes());
            file.extend(tensor.shape.iter().rev().flat_map(Field::bytes));
            file.extend(tensor.type_id.bytes());
            file.extend(tensor.offset.unwrap_or(data.len() as u64).bytes());
            data.extend(&tensor.data);
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        [file, data].concat()
    }

    pub(crate) fn write(&self, folder: &Path, name: &str) -> PathBuf {
        let path = folder.join(name);
        std::fs::write(&path, self.to_bytes()).unwrap();
        path
    }
}
