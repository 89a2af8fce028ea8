//! Translates a grammar's parts, and has llguidance compile the whole. This runs on the compiler's threads.

use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::Tool;
use llguidance::api::GrammarWithLexer;
use serde_json::{Value, json};

use super::builder::{Grammar, Part, Source, part_rule};
use super::matcher::Matcher;
use super::schema::{self, Strictness};
use super::translation::Translation;
use super::vocabulary::TokenVocabulary;
use super::work::WorkLimit;
use super::{client_lark, ebnf, lark};

/// The work limit for translation, about one second. The largest schemas that OpenAI accepts use a tenth of it.
const MAX_STEPS: usize = 2_000_000;
/// The work steps charged for unrolling a custom tool's Lark grammar, in addition to the size of its result.
const INPUT_LARK_STEPS: usize = 50_000;
/// llguidance recurses from each rule or group into those that it uses, and a stack overflow would end the process.
/// So it compiles on a stack that grows with their number. Only the part that is touched takes memory.
const STACK_BYTES_PER_RULE: usize = 16 << 10;
const BASE_STACK_BYTES: usize = 8 << 20;
const MAX_RULES: usize = 16_000;

/// A compiled grammar's matchers, in their initial state.
pub(super) struct Matchers {
    pub(super) full: Matcher,
    /// A matcher that omits the schemas of non-strict tools, if there are any.
    pub(super) fallback: Option<Matcher>,
}

/// `max_bytes` limits the total source size of the parts. The caller has checked that the mandatory parts fit.
pub(super) fn assemble(
    grammar: &Grammar,
    vocabulary: &Arc<TokenVocabulary>,
    max_bytes: usize,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Matchers, ApiError> {
    let refuse = |param: &str, cause: String| ApiError::invalid(param, format!("it cannot be enforced: {cause}"));
    let work = WorkLimit::new(MAX_STEPS, is_abandoned);
    let (advisory, binding): (Vec<_>, Vec<_>) =
        grammar.parts.iter().enumerate().partition(|(_, part)| part.strictness == Strictness::Advisory);

    // Translate the mandatory parts first, so that advisory ones cannot use up the limits.
    let mut fallback = Translation { text: format!("{}{}", grammar.rules, schema::TERMINALS), ..Default::default() };
    let mut bytes = 0;
    for (index, part) in binding {
        fallback.append(translate(index, part, &work).map_err(|cause| refuse(&part.param, cause))?);
        bytes += part.bytes;
    }

    let mut full = None;
    if let Some((_, first)) = advisory.first() {
        // All of a reply's calls are in one style, so they share the rule for any arguments.
        let any_object = json!({"type": "object"});
        let any_arguments = schema::translate(&any_object, "any", first.strictness, &first.style, &unlimited());
        fallback.append(any_arguments.map_err(ApiError::internal)?);
        let full = full.insert(fallback.clone());
        for (index, part) in advisory {
            let without_schema = format!("{}: any\n", part_rule(index));
            let fits = bytes + part.bytes <= max_bytes;
            let translation = if fits { translate(index, part, &work).ok() } else { None };
            match translation.filter(|translation| full.rules + translation.rules <= MAX_RULES) {
                Some(translation) => {
                    full.append(translation);
                    bytes += part.bytes;
                }
                None => full.text += &without_schema,
            }
            fallback.text += &without_schema;
        }
    }

    let fallback = compile(fallback, vocabulary, is_abandoned)?.map_err(|cause| refuse(grammar.param(), cause))?;
    Ok(match full.map(|full| compile(full, vocabulary, is_abandoned)).transpose()? {
        Some(Ok(full)) => Matchers { full, fallback: Some(fallback) },
        Some(Err(_)) | None => Matchers { full: fallback, fallback: None },
    })
}

fn unlimited() -> WorkLimit<'static> {
    WorkLimit::new(usize::MAX, &|| false)
}

/// Defines the part's rule.
fn translate(index: usize, part: &Part, work: &WorkLimit<'_>) -> Result<Translation, String> {
    let rule = part_rule(index);
    let from_schema = |schema: &Value| schema::translate(schema, &rule, part.strictness, &part.style, work);
    match &part.source {
        Source::Schema(schema) => from_schema(schema),
        Source::InputRegex(pattern) => from_schema(&input_schema(pattern)),
        Source::InputLark(source) => {
            work.spend(INPUT_LARK_STEPS)?;
            from_schema(&input_schema(&lark::to_regex(source)?))
        }
        Source::Regex(pattern) => {
            let source = format!("start: /{}/", llguidance::regex_to_lark(pattern, ""));
            client_lark::translate(&source, &rule, work)
        }
        Source::Lark(source) => client_lark::translate(source, &rule, work),
        Source::Ebnf(source) => client_lark::translate(&ebnf::to_lark(source)?, &rule, work),
    }
}

/// The arguments of a custom tool whose text must match `pattern`.
fn input_schema(pattern: &str) -> Value {
    let input = json!({"type": "string", "pattern": format!("^(?:{pattern})$")});
    json!({"properties": {Tool::INPUT: input}, "required": [Tool::INPUT], "additionalProperties": false})
}

/// The inner error means that the grammar is invalid. The outer error is an internal server failure.
fn compile(
    translation: Translation,
    vocabulary: &Arc<TokenVocabulary>,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Result<Matcher, String>, ApiError> {
    let Translation { text, nested, rules } = translation;
    if rules > MAX_RULES {
        return Ok(Err(format!("it comes to {rules} rules and groups, and the limit is {MAX_RULES}")));
    }
    if is_abandoned() {
        return Ok(Err("its client has left".into()));
    }
    let grammars = [GrammarWithLexer::from_lark(text)].into_iter().chain(nested).collect();
    let stack_bytes = BASE_STACK_BYTES + STACK_BYTES_PER_RULE * rules;
    let thread = std::thread::Builder::new().name("hilt-grammar".into()).stack_size(stack_bytes);
    let outcome = std::thread::scope(|scope| {
        let thread = thread.spawn_scoped(scope, || Matcher::compile(vocabulary, grammars));
        thread.ok()?.join().ok()
    });
    outcome.ok_or_else(|| ApiError::internal("the thread that compiles a grammar failed"))
}
