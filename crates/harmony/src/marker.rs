//! Harmony's control tokens, by name.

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

    /// The marker's text in the tokenizer.
    pub fn spelling(self) -> &'static str {
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"][self as usize]
    }
}
