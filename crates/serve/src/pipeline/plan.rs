//! How the replies to a prompt are read and constrained. This runs on the text workers.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, ToolChoice};

use super::Job;
use super::prompt::EncodedPrompt;
use crate::format::{MakeParser, PlainParser, ReplyParser};
use crate::grammar::{Grammar, GrammarBuilder, ReasoningTracker, ThinkingBudget};
use crate::model::ModelText;
use crate::text::Detokenizer;

#[derive(Clone)]
pub(super) struct OutputPlan {
    pub(super) parser: MakeParser,
    pub(super) grammar: Option<Arc<Grammar>>,
    pub(super) budget: Option<ThinkingBudget>,
}

impl OutputPlan {
    pub(super) fn new(job: &Job, prompt: &EncodedPrompt, text: &ModelText) -> Result<Self, ApiError> {
        let mut builder = GrammarBuilder::new(&text.tokenizer);
        builder.strict_format =
            prompt.conversation.as_ref().map_or(job.raw_format_is_strict, |conversation| conversation.strict_format);
        let (parser, start, budget) = match prompt.conversation.as_ref().zip(text.format.as_ref()) {
            Some((conversation, format)) => {
                let parser = format.parser(conversation, &prompt.tokens);
                let budget = job.thinking_budget.zip(format.end_of_reasoning());
                let budget = budget.map(|(tokens, closing)| thinking_budget(tokens, closing, &parser));
                builder.has_thinking_budget = budget.is_some();
                let is_constrained = budget.is_some() || needs_grammar(conversation);
                let start = is_constrained.then(|| format.grammar(conversation, &prompt.tokens, &mut builder));
                (parser, start, budget)
            }
            None if prompt.conversation.as_ref().is_some_and(|conversation| !conversation.tools.is_empty()) => {
                return Err(ApiError::invalid("tools", "this model has no chat template, so its calls cannot be read"));
            }
            None => {
                let format =
                    prompt.conversation.as_ref().map_or(&job.raw_format, |conversation| &conversation.response_format);
                let tokenizer = Arc::clone(&text.tokenizer);
                let parser: MakeParser = Arc::new(move |skip_control_tokens| {
                    let tokenizer = Arc::clone(&tokenizer);
                    let detokenizer = Detokenizer::default();
                    Box::new(PlainParser { tokenizer, detokenizer, skip_control_tokens })
                });
                (parser, format.as_ref().map(|format| Ok(builder.response_format(format))), None)
            }
        };
        Ok(Self { parser, grammar: start.transpose()?.map(|start| Arc::new(builder.finish(&start))), budget })
    }
}

/// The reply's own parser decides what counts as reasoning, so that the budget and the reply cannot disagree.
fn thinking_budget(tokens: usize, closing: Arc<[u32]>, parser: &MakeParser) -> ThinkingBudget {
    let parser = Arc::clone(parser);
    ThinkingBudget { tokens, closing, new_tracker: Arc::new(move || Box::new(ParserTracker(parser(true)))) }
}

struct ParserTracker(Box<dyn ReplyParser>);

impl ReasoningTracker for ParserTracker {
    fn push(&mut self, token: u32) {
        self.0.push(token, &mut Vec::new());
    }

    fn is_reasoning(&self) -> bool {
        self.0.is_reasoning()
    }
}

/// Whether an unconstrained model could generate output that the request rules out.
fn needs_grammar(conversation: &Conversation) -> bool {
    let Conversation { tools, tool_choice, allowed_tools, response_format, .. } = conversation;
    let limits_calls = *tool_choice != ToolChoice::Auto
        || allowed_tools.is_some()
        || conversation.call_limit().is_some()
        || tools.iter().any(|tool| tool.strict);
    response_format.is_some() || (limits_calls && !tools.is_empty())
}
