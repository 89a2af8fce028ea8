//! Decides which tags a model's reasoning has, and whether a reply starts with it.

use super::dialect::Dialect;
use crate::config::ReasoningParser;
use crate::format::markup::{CallSyntax, ThinkTags, Thinking};
use crate::text::Tokenizer;

/// The tags, and what to expect after a prompt that neither opens nor closes the reasoning.
///
/// `source` is the template's text, and `syntax` is the one in which calls are read.
pub(super) fn choose(
    parser: ReasoningParser,
    source: &str,
    tokenizer: &Tokenizer,
    dialect: Dialect,
    syntax: Option<&CallSyntax>,
) -> (ThinkTags, Thinking) {
    let find = |is_known: &dyn Fn(&str) -> bool| {
        ThinkTags::ALL.into_iter().find(|tags| is_known(tags.open) || is_known(tags.close))
    };
    // A tag that is a control token would be dropped from the reply, so it counts even if the template lacks it.
    let found = find(&|tag| source.contains(tag)).or_else(|| find(&|tag| tokenizer.control_id(tag).is_some()));
    let (tags, thinking) = match parser {
        ReasoningParser::Auto => found.map_or((ThinkTags::THINK, Thinking::Never), |tags| (tags, Thinking::Optional)),
        ReasoningParser::None => (ThinkTags::THINK, Thinking::Never),
        ReasoningParser::Think => (ThinkTags::THINK, Thinking::Optional),
        ReasoningParser::DeepseekR1 => (ThinkTags::THINK, Thinking::Open),
        ReasoningParser::Mistral => (ThinkTags::MISTRAL, Thinking::Optional),
        ReasoningParser::Gemma4 => (ThinkTags::GEMMA4, Thinking::Optional),
    };
    let of_syntax = dialect.syntax.or(syntax).and_then(|syntax| syntax.think_tags);
    let models_own = of_syntax.or(dialect.has_unspaced_reasoning.then_some(ThinkTags::UNSPACED));
    (models_own.filter(|own| own.open == tags.open).unwrap_or(tags), thinking)
}
