//! The parts of a model that turn images into tokens and pixels.

use std::path::Path;

use hilt_executor::model::LoadError;
use serde_json::{Map, Value};

use crate::config::Settings;
use crate::images::{ImageProcessor, ImageTokens, PROCESSOR_FILES, TEXT_ONLY_ADVICE, has_vision_encoder};
use crate::text::Tokenizer;

pub(crate) struct ModelVision {
    pub(crate) processor: ImageProcessor,
    pub(crate) tokens: ImageTokens,
    /// The id of the placeholder token.
    pub(crate) placeholder: u32,
}

impl ModelVision {
    /// Returns `None` if the model in `folder` is text-only or images are disabled.
    pub(super) fn load(
        folder: &Path,
        tokenizer: &Tokenizer,
        named_tokens: &Map<String, Value>,
        settings: &Settings,
    ) -> Result<Option<Self>, LoadError> {
        let Some(processor) = ImageProcessor::load(folder, named_tokens, settings)? else {
            if settings.images.max_images > 0 && has_vision_encoder(folder)? {
                let files = PROCESSOR_FILES.join(" or ");
                tracing::warn!("the model has no image processor in {files}, so it reads only text");
            }
            return Ok(None);
        };
        let tokens = processor.tokens();
        // Image markers must be added tokens, since only those can be kept out of a client's text.
        let id_of = |token: &String| {
            tokenizer.added_token_id(token).ok_or_else(|| {
                LoadError::new(
                    folder,
                    format!("the tokenizer lacks the added token {token}, which images need; {TEXT_ONLY_ADVICE}"),
                )
            })
        };
        for token in tokens.delimiters.iter().chain([&tokens.marker]) {
            id_of(token)?;
        }
        let placeholder = id_of(&tokens.placeholder)?;
        Ok(Some(Self { processor, tokens, placeholder }))
    }

    /// The tokens that a client must not be able to write.
    pub(super) fn markers(&self) -> impl Iterator<Item = String> {
        let ImageTokens { marker, placeholder, delimiters, .. } = &self.tokens;
        [marker, placeholder].into_iter().chain(delimiters).cloned()
    }
}
