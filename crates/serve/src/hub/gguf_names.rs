//! Choosing among GGUF files by their names, such as `Q8_0/NAME-Q8_0-00001-of-00002.gguf`.

use std::collections::BTreeSet;

use hilt_executor::gguf::{split_names, strip_extension, strip_part_suffix};

/// What llama.cpp takes, in this order, when no quantization is asked for.
const DEFAULT_QUANTIZATIONS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// Words in the names of companion files that are not models: vision encoders and quantization statistics.
const COMPANION_WORDS: [&str; 2] = ["MMPROJ", "IMATRIX"];
/// The file name prefixes of draft models for speculative decoding.
const DRAFT_PREFIXES: [&str; 4] = ["MTP-", "EAGLE3-", "DFLASH-", "DSPARK-"];
const WORD_SEPARATORS: [char; 3] = ['-', '.', '/'];

/// The first part of each model among `paths`, in alphabetical order.
pub(super) fn gguf_models(paths: &[String]) -> Vec<String> {
    let is_model = |path: &&String| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_uppercase();
        let is_companion = COMPANION_WORDS.iter().any(|word| name.contains(word));
        let is_draft = DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        // macOS writes a hidden `._NAME.gguf` beside each file on some disks.
        strip_extension(&name).is_some() && !is_companion && !is_draft && !name.starts_with('.')
    };
    let first_parts = paths.iter().filter(is_model).filter_map(|path| split_names(path).into_iter().next());
    first_parts.collect::<BTreeSet<_>>().into_iter().collect()
}

pub(super) fn has_safetensors(paths: &[String]) -> bool {
    paths.iter().any(|path| path.ends_with(".safetensors"))
}

/// The model that `tag` asks for, or the default one. A tag is a quantization, or other whole words of a path.
pub(super) fn choose<'a>(models: &'a [String], tag: Option<&str>) -> Option<&'a String> {
    // The shortest path has the fewest other words. So `Q4_K_M` prefers the plain file to `UD-Q4_K_M`.
    let with_tag =
        |tag: &str| models.iter().filter(|path| has_tag(path, tag)).min_by_key(|path| model_name(path).len());
    match tag {
        Some(tag) => with_tag(tag),
        None => DEFAULT_QUANTIZATIONS.into_iter().find_map(with_tag).or(models.first()),
    }
}

/// A tag for each of `models`, for an error message.
pub(super) fn list_tags(models: &[String]) -> String {
    let tags: BTreeSet<String> = models.iter().map(|path| quantization(path).unwrap_or_else(|| path.clone())).collect();
    Vec::from_iter(tags).join(", ")
}

fn has_tag(path: &str, tag: &str) -> bool {
    let tag = tag.to_ascii_uppercase();
    if is_quantization(&tag) && !tag.contains(WORD_SEPARATORS) {
        return quantization(path) == Some(tag);
    }
    let path = path.to_ascii_uppercase();
    let path_words = Vec::from_iter(path.split(WORD_SEPARATORS));
    let tag_words = Vec::from_iter(tag.split(WORD_SEPARATORS));
    path_words.windows(tag_words.len()).any(|words| words == tag_words)
}

/// The last quantization named in a path, in upper case. An earlier one names the source that the file was made from.
fn quantization(path: &str) -> Option<String> {
    let name = model_name(path).to_ascii_uppercase();
    name.rsplit(WORD_SEPARATORS).find_map(|word| {
        // Some names attach the quantization with an underscore, as in `NAME_Q4_K_M`.
        let starts = std::iter::once(0).chain(word.match_indices('_').map(|(index, _)| index + 1));
        starts.map(|start| &word[start..]).find(|ending| is_quantization(ending)).map(str::to_owned)
    })
}

/// A path without its extension or the number of its part.
fn model_name(path: &str) -> &str {
    strip_part_suffix(strip_extension(path).unwrap_or(path))
}

/// Whether a word in upper case starts as the name of a ggml type does.
fn is_quantization(word: &str) -> bool {
    let precedes_digit = |prefix: &str| {
        word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
    };
    let is_float = ["F16", "F32", "BF16", "FP16", "FP32"].contains(&word);
    is_float || ["Q", "IQ", "TQ", "MXFP", "NVFP"].into_iter().any(precedes_digit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATHS: [&str; 14] = [
        "README.md",
        "BF16/m-BF16-00002-of-00002.gguf",
        "BF16/m-BF16-00001-of-00002.gguf",
        "IQ4_XS/m.gguf",
        "imatrix-Q2_K.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m-f16-Q6_K.gguf",
        "m.q4_k_m.GGUF",
        "m_Q8_0.gguf",
        "mini.gguf",
        "mmproj-F16.gguf",
        "mtp-m-Q5_0.gguf",
        "._m-Q4_0.gguf",
    ];

    fn models(paths: &[&str]) -> Vec<String> {
        gguf_models(&Vec::from_iter(paths.iter().map(|&path| path.to_owned())))
    }

    #[test]
    fn a_tag_is_a_whole_word_in_either_case() {
        let models = models(&PATHS);
        for (tag, expected) in [
            ("Q4_K_M", "m.q4_k_m.GGUF"),
            ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
            ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("bf16", "BF16/m-BF16-00001-of-00002.gguf"),
            ("IQ4_XS", "IQ4_XS/m.gguf"),
            ("Q6_K", "m-f16-Q6_K.gguf"),
            ("Q8_0", "m_Q8_0.gguf"),
            ("mini.gguf", "mini.gguf"),
        ] {
            assert_eq!(choose(&models, Some(tag)).unwrap(), expected, "{tag}");
        }
        for tag in ["F16", "Q4_K", "Q4_XS", "Q2_K", "Q5_0", "Q4_0", "mmproj", "min"] {
            assert_eq!(choose(&models, Some(tag)), None, "{tag}");
        }
        assert_eq!(list_tags(&models), "BF16, IQ4_XS, Q4_K_M, Q4_K_XL, Q6_K, Q8_0, mini.gguf");
    }

    #[test]
    fn the_default_is_that_of_llama_cpp() {
        let default = |paths: &[&str]| choose(&models(paths), None).cloned();
        assert_eq!(default(&PATHS).unwrap(), "m.q4_k_m.GGUF");
        assert_eq!(default(&["m-F16.gguf", "m-Q8_0.gguf"]).unwrap(), "m-Q8_0.gguf");
        assert_eq!(default(&["m-Q6_K.gguf", "m-F16.gguf"]).unwrap(), "m-F16.gguf");
        assert_eq!(default(&["mmproj-F16.gguf"]), None);
    }
}
