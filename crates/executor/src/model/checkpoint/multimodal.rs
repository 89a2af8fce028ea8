//! Where a multimodal checkpoint keeps its decoder and its encoders.

/// The modules that turn an image into embeddings.
const VISION_MODULES: [&str; 8] = [
    "visual.",
    "mm_projector.",
    "vision_tower.",
    "multi_modal_projector.",
    "vision_embedder.",
    "embed_vision.",
    "vision_model.",
    "connector.",
];

/// The modules that turn audio into embeddings. They are never read.
const AUDIO_MODULES: [&str; 2] = ["audio_tower.", "embed_audio."];

/// Whether a stored tensor belongs to the decoder.
pub(super) fn is_for_text(tensor: &str) -> bool {
    !is_for_images(tensor) && !is_within(tensor, &AUDIO_MODULES)
}

/// Whether it belongs to the vision encoder.
pub(super) fn is_for_images(tensor: &str) -> bool {
    is_within(tensor, &VISION_MODULES)
}

fn is_within(tensor: &str, modules: &[&str]) -> bool {
    let tensor = tensor.strip_prefix("model.").unwrap_or(tensor);
    modules.iter().any(|module| tensor.starts_with(module))
}

/// The names that a multimodal wrapper may give the decoder's tensor `name`: the hub's, the in-memory name in
/// `transformers`, and Idefics3's.
pub(super) fn wrapped_names(name: &str) -> [String; 3] {
    let within_decoder = name.strip_prefix("model.").unwrap_or(name);
    [
        format!("language_model.{name}"),
        format!("model.language_model.{within_decoder}"),
        format!("model.text_model.{within_decoder}"),
    ]
}
