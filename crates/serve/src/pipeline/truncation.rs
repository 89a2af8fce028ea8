//! `truncation: "auto"`: a conversation that does not fit the context loses its oldest turns.

use std::sync::Arc;

use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::{ApiError, ErrorKind};

use super::{Pipeline, Prompt};
use crate::telemetry::Caller;

/// A conversation, and the positions where it can be truncated. A turn runs from one user message to the next, so a
/// tool call is never separated from its result.
struct History {
    conversation: Conversation,
    add_special_tokens: bool,
    /// The index of each turn's first message.
    starts: Vec<usize>,
}

impl History {
    /// A prompt with the leading instructions and the last `count` turns.
    fn last_turns(&self, count: usize) -> Prompt {
        let mut conversation = self.conversation.clone();
        let is_instruction = |role| matches!(role, Role::System | Role::Developer);
        let instructions = conversation.messages.iter().take_while(|message| is_instruction(message.role)).count();
        conversation.messages.drain(instructions..self.starts[self.starts.len() - count]);
        Prompt::Chat { conversation, add_special_tokens: self.add_special_tokens }
    }

    fn whole(&self) -> Prompt {
        Prompt::Chat { conversation: self.conversation.clone(), add_special_tokens: self.add_special_tokens }
    }
}

impl Pipeline {
    /// How many tokens a job with this prompt would be given, once any turns that do not fit have been dropped.
    pub(crate) async fn count_truncated(
        &self,
        mut prompt: Prompt,
        max_tokens: Option<usize>,
    ) -> Result<usize, ApiError> {
        self.load_images(&mut prompt, true, &Caller::current()).await?;
        Ok(self.tokenize(self.truncate_history(prompt, max_tokens).await?).await?.len())
    }

    /// The prompt itself if it fits. Otherwise its latest turns, as many as leave room for the reply.
    pub(super) async fn truncate_history(&self, prompt: Prompt, max_tokens: Option<usize>) -> Result<Prompt, ApiError> {
        let Prompt::Chat { conversation, add_special_tokens } = prompt else { return Ok(prompt) };
        let messages = conversation.messages.iter().enumerate();
        let starts = messages.filter(|(_, message)| message.role == Role::User).map(|(index, _)| index).collect();
        let history = Arc::new(History { conversation, add_special_tokens, starts });
        let build = async |turns: Option<usize>| {
            let history = Arc::clone(&history);
            self.offload(move || turns.map_or_else(|| history.whole(), |count| history.last_turns(count))).await
        };

        let context = self.limits().max_seq_len;
        if history.starts.is_empty() || self.is_shorter_than(context, build(None).await?).await? {
            return build(None).await;
        }
        // Leave room for the reply: `max_tokens`, but at most a quarter of the context, since a reply with no limit
        // could use all of it.
        let limit = context - max_tokens.unwrap_or(usize::MAX).min(context / 4);

        // The last turn is always kept. Double the number of turns until the prompt is too long, so that little is
        // tokenized beyond what fits, and then bisect.
        let mut fitting = 1;
        let mut too_many = history.starts.len() + 1;
        while fitting + 1 < too_many {
            let count = (2 * fitting).min(fitting.midpoint(too_many));
            if self.is_shorter_than(limit, build(Some(count)).await?).await? {
                fitting = count;
            } else {
                too_many = count;
            }
        }
        build(Some(fitting)).await
    }

    async fn is_shorter_than(&self, limit: usize, prompt: Prompt) -> Result<bool, ApiError> {
        match self.tokenize(prompt).await {
            Ok(tokens) => Ok(tokens.len() < limit),
            Err(error) if error.kind == ErrorKind::ContextLength => Ok(false),
            Err(error) => Err(error),
        }
    }
}
