//! Harmony's control tokens, in one tokenizer's ids.

use std::sync::Arc;

use hilt_protocol::ApiError;

use crate::{Piece, Prompt};

/// What Harmony needs of a tokenizer.
pub trait Vocabulary: Send + Sync {
    /// The id of the control token that is spelled so.
    fn control_id(&self, spelling: &str) -> Option<u32>;
    /// The bytes of a token that spells text. A control token and an unknown id have none.
    fn text_bytes(&self, id: u32) -> &[u8];
    /// Tokenizes text in which nothing is a control token.
    fn encode_text(&self, text: &str) -> Result<Vec<u32>, ApiError>;
}

/// A control token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Starts a message's header.
    Start,
    /// Goes before the channel's name.
    Channel,
    /// Goes before the content's type.
    Constrain,
    /// Ends the header.
    Message,
    /// Ends a message.
    End,
    /// Ends a call, and the reply.
    Call,
    /// Ends the answer, and the reply.
    Return,
}

impl Marker {
    /// Every marker, in order.
    pub const ALL: [Self; 7] =
        [Self::Start, Self::Channel, Self::Constrain, Self::Message, Self::End, Self::Call, Self::Return];

    /// Its name in the tokenizer.
    pub fn spelling(self) -> &'static str {
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"][self as usize]
    }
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

    /// The same, with `encode_text` appending the ids of each text to those so far.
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
