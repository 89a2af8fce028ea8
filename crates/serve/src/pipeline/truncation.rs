//! `truncation: "auto"`: a conversation that does not fit the context loses its oldest turns.

use std::sync::Arc;

use hilt_protocol::conversation::{Conversation, Role};
use hilt_protocol::{ApiError, ErrorKind};

use super::{Pipeline, Prompt};
use crate::telemetry::Caller;

/// A conversation, and the positions where it can be truncated. A tool call is never separated from its result.
struct History {
    conversation: Conversation,
    add_special_tokens: bool,
    /// The index of the last user message, which is always kept.
    last_question: usize,
    /// The index of each turn's first message. A turn starts at a user message. After the last of those, each round of an agent's
    /// tool loop counts as a turn too, since such a loop can fill the context by itself.
    starts: Vec<usize>,
}

impl History {
    fn new(conversation: Conversation, add_special_tokens: bool) -> Self {
        let roles = Vec::from_iter(conversation.messages.iter().map(|message| message.role));
        let last_question = roles.iter().rposition(|&role| role == Role::User).unwrap_or(roles.len());
        let is_start = |&index: &usize| match roles[index] {
            Role::User => true,
            Role::Assistant => index > last_question && roles[index - 1] == Role::Tool,
            _ => false,
        };
        let starts = (0..roles.len()).filter(is_start).collect();
        Self { conversation, add_special_tokens, last_question, starts }
    }

    /// A prompt with the leading instructions, the last user message and the last `count` turns.
    fn last_turns(&self, count: usize) -> Prompt {
        let mut conversation = self.conversation.clone();
        let is_instruction = |role| matches!(role, Role::System | Role::Developer);
        let instructions = conversation.messages.iter().take_while(|message| is_instruction(message.role)).count();
        let start = self.starts[self.starts.len() - count];
        if start > self.last_question {
            conversation.messages.drain(self.last_question + 1..start);
        }
        conversation.messages.drain(instructions..start.min(self.last_question));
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
        let history = Arc::new(History::new(conversation, add_special_tokens));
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
