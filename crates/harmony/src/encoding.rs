//! Harmony's control tokens, in one tokenizer's ids.

use std::sync::Arc;

use hilt_protocol::ApiError;

use crate::marker::Marker;
use crate::render::{Piece, Prompt};

/// What Harmony needs of a tokenizer.
pub trait Vocabulary: Send + Sync {
    /// The id of the control token with this spelling.
    fn control_id(&self, spelling: &str) -> Option<u32>;
    /// The bytes of a token that spells text. A control token and an unknown id have none.
    fn text_bytes(&self, id: u32) -> &[u8];
    /// Tokenizes text in which nothing is a control token.
    fn encode_text(&self, text: &str) -> Result<Vec<u32>, ApiError>;
}

/// A vocabulary that has every marker.
#[derive(Clone)]
pub struct Encoding {
    pub(crate) vocabulary: Arc<dyn Vocabulary>,
    ids: [u32; Marker::ALL.len()],
}

impl Encoding {
    /// Looks the markers up by name. The error is the first that is missing.
    pub fn new(vocabulary: Arc<dyn Vocabulary>) -> Result<Self, Marker> {
        let mut ids = [0; _];
        for marker in Marker::ALL {
            ids[marker as usize] = vocabulary.control_id(marker.spelling()).ok_or(marker)?;
        }
        Ok(Self { vocabulary, ids })
    }

    /// The marker's token id.
    pub fn id(&self, marker: Marker) -> u32 {
        self.ids[marker as usize]
    }

    /// The prompt's token ids. Only its markers become control tokens.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>, ApiError> {
        self.encode_with(prompt, |text, ids| {
            ids.extend(self.vocabulary.encode_text(text)?);
            Ok(())
        })
    }

    /// Like `encode`, but calls `encode_text` to append the ids of each piece of text.
    pub fn encode_with(
        &self,
        prompt: &Prompt,
        mut encode_text: impl FnMut(&str, &mut Vec<u32>) -> Result<(), ApiError>,
    ) -> Result<Vec<u32>, ApiError> {
        let mut ids = Vec::new();
        for piece in &prompt.0 {
            match piece {
                Piece::Marker(marker) => ids.push(self.id(*marker)),
                Piece::Text(text) => encode_text(text, &mut ids)?,
            }
        }
        Ok(ids)
    }

    pub(crate) fn marker(&self, id: u32) -> Option<Marker> {
        Marker::ALL.into_iter().find(|&marker| self.id(marker) == id)
    }
}
