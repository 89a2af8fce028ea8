//! The pieces that a reply is made of.

use hilt_executor::{Drafts, KvBlocks, Logprobs, Metrics, Timeline};
use hilt_protocol::reply::Part;

use crate::telemetry::usage::Usage;

/// An increment of one choice's output. Merging all of a choice's deltas gives the whole choice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// The choice's index.
    pub choice: usize,
    /// The choice's new parts.
    pub parts: Vec<Part>,
    /// The choice's new tokens. Their text may come later, if it is being held back.
    pub tokens: Vec<ReplyToken>,
    /// Set in the choice's last delta.
    pub finish: Option<Finish>,
    /// What this adds to the usage.
    pub(crate) usage: Usage,
    /// The choice's timeline so far.
    pub(crate) timeline: Option<Timeline>,
    /// Set in the choice's last delta.
    pub(crate) metrics: Option<Box<Metrics>>,
    /// The prompt's KV blocks, in the last delta of a context worker's first choice.
    pub(crate) kv: Option<KvBlocks>,
}

/// A token of a reply, or of an echoed prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ReplyToken {
    /// The token id.
    pub id: u32,
    /// How many characters of the choice's text come before it.
    pub text_offset: usize,
    /// The token's logprobs, if requested. A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model generated an EOS token.
    Eos,
    /// The model ended its reply after calling tools.
    ToolCalls,
    /// The output matched one of the job's stop strings.
    StopString(String),
    /// The model generated one of the job's stop tokens.
    StopToken(u32),
    /// The choice reached `max_tokens` or the end of the context.
    Length,
}

impl Delta {
    /// The choice's counts of drafted and accepted tokens, once it has ended, if it had any drafts.
    pub fn drafts(&self) -> Option<&Drafts> {
        self.metrics.as_ref().map(|metrics| &metrics.drafts).filter(|drafts| !drafts.drafted.is_empty())
    }

    /// The text among its parts.
    pub fn text(&self) -> String {
        self.parts.iter().map(|part| if let Part::Text(text) = part { text.as_str() } else { "" }).collect()
    }

    /// The reasoning among its parts.
    pub fn reasoning(&self) -> String {
        self.parts.iter().map(|part| if let Part::Reasoning(text) = part { text.as_str() } else { "" }).collect()
    }
}
