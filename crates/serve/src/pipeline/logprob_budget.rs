//! The limit on a reply's logprobs, each of which takes about a hundred times the memory of a token's text.

use hilt_executor::Request;
use hilt_protocol::ApiError;

use super::Job;
use super::admission::at_most;

/// Counts the logprobs that a job may receive, prompt by prompt.
pub(super) struct LogprobBudget {
    limit: usize,
    /// The number of choices, summed over the job's prompts.
    choices: usize,
    spent: usize,
}

impl LogprobBudget {
    pub(super) fn new(limit: usize, choices: usize) -> Self {
        Self { limit, choices, spent: 0 }
    }

    /// Charges one prompt's logprobs to the budget. `room` is the context left for the reply. A request without
    /// `max_tokens` is capped at its share rather than rejected, since on a long context its worst case far exceeds
    /// what it will generate.
    pub(super) fn spend(&mut self, job: &Job, request: &mut Request, room: usize) -> Result<(), ApiError> {
        let per_token = 1 + job.logprobs.unwrap_or(0);
        let mut tokens = if job.echo { request.prompt.len() } else { 0 };
        if job.logprobs.is_some() {
            let share = (self.limit / self.choices / per_token).saturating_sub(tokens);
            request.max_tokens = job.max_tokens.unwrap_or(share.max(1));
            tokens += request.max_tokens.min(room);
        }
        self.spent = self.spent.saturating_add(tokens.saturating_mul(job.choices).saturating_mul(per_token));
        let what = "the echoed tokens and max_tokens, times n, times (logprobs + 1),";
        at_most(if job.echo { "echo" } else { "logprobs" }, what, self.spent, self.limit, "max_scores")
    }
}
