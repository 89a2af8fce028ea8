//! Where a multimodal checkpoint keeps its decoder, and which of its tensors text has no use for.

/// The modules that turn an image or a sound into embeddings.
const ENCODER_MODULES: [&str; 8] = [
    "visual.",
    "mm_projector.",
    "vision_tower.",
    "multi_modal_projector.",
    "vision_embedder.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];

/// Whether a stored tensor belongs to the decoder. The others are never read.
pub(super) fn is_for_text(tensor: &str) -> bool {
    let tensor = tensor.strip_prefix("model.").unwrap_or(tensor);
    !ENCODER_MODULES.iter().any(|module| tensor.starts_with(module))
}

/// What a wrapper may call the decoder's tensor `name`: first as on the hub, and then as `transformers` has it in memory.
pub(super) fn wrapped_names(name: &str) -> [String; 2] {
    let within_decoder = name.strip_prefix("model.").unwrap_or(name);
    [format!("language_model.{name}"), format!("model.language_model.{within_decoder}")]
}
