//! XGrammar's structural tags, which vLLM, SGLang and trtllm-serve take: free text in which certain markers start constrained parts.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ApiError;
use crate::conversation::ResponseFormat;
use crate::json::read_at;

/// [`ResponseFormat`] is part of the released API and cannot gain a variant. So a structural tag is represented as a
/// Lark grammar that consists of this directive and the tag's JSON, just as `%json` embeds a schema in Lark.
const DIRECTIVE: &str = "%structural_tag ";

const MAX_FORMATS: usize = 4096;
const MAX_TEXT_BYTES: usize = 128 << 10;
/// The limit on the triggers and the `excludes` of one run of free text.
const MAX_MARKERS: usize = 64;
const MAX_REPEATS: u32 = 4096;

/// A part of the output.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Format {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Value,
        style: Option<String>,
        #[serde(default)]
        excludes: Vec<String>,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
        max_tokens: Option<u32>,
        max_chars: Option<u32>,
    },
    Regex {
        pattern: String,
    },
    Grammar {
        grammar: String,
        #[serde(default)]
        syntax: GrammarSyntax,
    },
    Sequence {
        elements: Vec<Format>,
    },
    Or {
        elements: Vec<Format>,
    },
    Optional {
        content: Box<Format>,
    },
    Star {
        content: Box<Format>,
    },
    Plus {
        content: Box<Format>,
    },
    /// A `max` of -1 is no limit.
    Repeat {
        content: Box<Format>,
        min: u32,
        max: i64,
    },
    Tag(Tag),
    /// Free text in which each trigger must continue as one of the tags that begin with it.
    TriggeredTags {
        triggers: Vec<String>,
        tags: Vec<Tag>,
        /// Whether the output starts with a tag.
        #[serde(default)]
        at_least_one: bool,
        #[serde(default)]
        stop_after_first: bool,
        #[serde(default)]
        excludes: Vec<String>,
    },
    TagsWithSeparator {
        tags: Vec<Tag>,
        separator: String,
        #[serde(default)]
        at_least_one: bool,
        #[serde(default)]
        stop_after_first: bool,
    },
}

/// The language that a grammar is written in.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum GrammarSyntax {
    #[default]
    Ebnf,
    Lark,
}

/// Some content between two markers.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Tag {
    pub begin: String,
    pub content: Box<Format>,
    pub end: Ends,
}

/// The marker that ends a tag, or several of which any will do.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a tag's `end` must be a string or a list of strings")]
#[allow(missing_docs)]
pub enum Ends {
    One(String),
    Several(Vec<String>),
}

impl Ends {
    /// All the end markers.
    pub fn all(&self) -> Vec<&str> {
        match self {
            Self::One(end) => vec![end],
            Self::Several(ends) => ends.iter().map(String::as_str).collect(),
        }
    }
}

/// The form with `format`, or the older one with `structures` and `triggers`.
#[derive(Deserialize)]
struct StructuralTag {
    format: Option<Format>,
    structures: Option<Vec<Structure>>,
    triggers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Structure {
    begin: String,
    schema: Option<Value>,
    end: String,
}

impl From<Structure> for Tag {
    fn from(Structure { begin, schema, end }: Structure) -> Self {
        let json_schema = schema.unwrap_or(Value::Bool(true));
        let content = Format::JsonSchema { json_schema, style: None, excludes: Vec::new() };
        Self { begin, content: Box::new(content), end: Ends::One(end) }
    }
}

/// Reads the structural tag that a request has at `param`.
pub(super) fn read(given: &Value, param: &str) -> Result<ResponseFormat, ApiError> {
    let format = match read_at(param, given)? {
        StructuralTag { format: Some(format), .. } => format,
        StructuralTag { structures: Some(structures), triggers, .. } => Format::TriggeredTags {
            triggers: triggers.ok_or_else(|| ApiError::missing(&format!("{param}.triggers")))?,
            tags: structures.into_iter().map(Tag::from).collect(),
            at_least_one: false,
            stop_after_first: false,
            excludes: Vec::new(),
        },
        _ => return Err(ApiError::missing(&format!("{param}.format"))),
    };
    Checker::default().check(&format).map_err(|cause| ApiError::invalid(param, cause))?;
    let json = serde_json::to_string(&format).expect("a format is plain data");
    Ok(ResponseFormat::Lark(format!("{DIRECTIVE}{json}")))
}

impl Format {
    /// The structural tag that this response format stands for, if it is one. It has been checked.
    pub fn of(format: &ResponseFormat) -> Option<Self> {
        let ResponseFormat::Lark(source) = format else { return None };
        let format = serde_json::from_str(source.strip_prefix(DIRECTIVE)?).ok()?;
        Checker::default().check(&format).is_ok().then_some(format)
    }

    /// Whether the format may end in free text, which continues until the marker that follows the format.
    pub fn is_open(&self) -> bool {
        match self {
            Self::AnyText { .. } => true,
            Self::TriggeredTags { at_least_one, stop_after_first, .. } => !(*at_least_one && *stop_after_first),
            Self::Sequence { elements } => elements.last().is_some_and(Self::is_open),
            Self::Or { elements } => elements.iter().any(Self::is_open),
            Self::Optional { content } => content.is_open(),
            Self::Tag(tag) => tag.is_open(),
            _ => false,
        }
    }

    /// The fixed text that it starts with, if it is a `const_string` or a `tag`.
    pub fn opening(&self) -> Option<&str> {
        match self {
            Self::ConstString { value: text } | Self::Tag(Tag { begin: text, .. }) if !text.is_empty() => Some(text),
            _ => None,
        }
    }
}

impl Tag {
    /// Whether the tag may end in free text, because it needs no end marker and its content is open-ended.
    pub fn is_open(&self) -> bool {
        self.end.all().contains(&"") && self.content.is_open()
    }
}

/// Finds what cannot be enforced, and bounds the size of the grammar.
#[derive(Default)]
struct Checker {
    formats: usize,
    text_bytes: usize,
}

fn ensure(holds: bool, rule: impl std::fmt::Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_string()) }
}

impl Checker {
    fn check(&mut self, format: &Format) -> Result<(), String> {
        self.count_format()?;
        match format {
            Format::ConstString { value } => self.count_text(value),
            Format::JsonSchema { style, excludes, .. } => {
                ensure(style.as_ref().is_none_or(|style| style == "json"), "the only `style` is `json`")?;
                ensure(excludes.is_empty(), "a `json_schema` cannot have `excludes`")
            }
            Format::AnyText { excludes, max_tokens, max_chars } => {
                ensure(max_tokens.or(*max_chars).is_none(), "`any_text` cannot have a length; use a `regex`")?;
                self.check_markers(excludes)
            }
            Format::Regex { .. } | Format::Grammar { .. } => Ok(()),
            Format::Sequence { elements } => {
                self.check_elements(elements)?;
                let has_end = |pair: &[Format]| !pair[0].is_open() || pair[1].opening().is_some();
                ensure(elements.windows(2).all(has_end), "only a `const_string` or a `tag` can follow free text")
            }
            Format::Or { elements } => self.check_elements(elements),
            Format::Optional { content } => self.check(content),
            Format::Star { content } | Format::Plus { content } => self.check_repeated(content),
            Format::Repeat { content, min, max } => {
                let is_in_range =
                    *min <= MAX_REPEATS && (*max == -1 || (i64::from(*min)..=MAX_REPEATS.into()).contains(max));
                ensure(is_in_range, format_args!("`repeat` needs min <= max <= {MAX_REPEATS}, or a max of -1"))?;
                self.check_repeated(content)
            }
            Format::Tag(tag) => self.check_tag(tag),
            Format::TriggeredTags { triggers, tags, excludes, .. } => {
                self.check_markers(triggers)?;
                self.check_markers(excludes)?;
                self.check_tags(tags)?;
                check_triggers(triggers, tags)
            }
            Format::TagsWithSeparator { tags, separator, .. } => {
                self.count_text(separator)?;
                self.check_tags(tags)
            }
        }
    }

    fn check_elements(&mut self, elements: &[Format]) -> Result<(), String> {
        ensure(!elements.is_empty(), "`elements` must not be empty")?;
        elements.iter().try_for_each(|element| self.check(element))
    }

    fn check_repeated(&mut self, content: &Format) -> Result<(), String> {
        self.check(content)?;
        ensure(!content.is_open(), "free text cannot be repeated; put it in a `tag`")
    }

    fn check_tags(&mut self, tags: &[Tag]) -> Result<(), String> {
        ensure(!tags.is_empty(), "there must be a tag")?;
        tags.iter().try_for_each(|tag| self.check_tag(tag))
    }

    fn check_tag(&mut self, tag: &Tag) -> Result<(), String> {
        self.count_format()?;
        let ends = tag.end.all();
        ensure((1..=MAX_MARKERS).contains(&ends.len()), format_args!("a tag must have from 1 to {MAX_MARKERS} ends"))?;
        self.count_text(&tag.begin)?;
        // Open content is written out for each end that it may have.
        let copies = if tag.content.is_open() { ends.len() } else { 1 };
        (0..copies).try_for_each(|_| self.check(&tag.content))?;
        ends.into_iter().try_for_each(|end| self.count_text(end))
    }

    fn check_markers(&mut self, markers: &[String]) -> Result<(), String> {
        ensure(
            markers.len() <= MAX_MARKERS,
            format_args!("there may be at most {MAX_MARKERS} triggers or `excludes`"),
        )?;
        ensure(markers.iter().all(|marker| !marker.is_empty()), "a trigger or an entry of `excludes` is empty")?;
        markers.iter().try_for_each(|marker| self.count_text(marker))
    }

    fn count_format(&mut self) -> Result<(), String> {
        self.formats += 1;
        ensure(self.formats <= MAX_FORMATS, format_args!("it has more than {MAX_FORMATS} formats"))
    }

    fn count_text(&mut self, text: &str) -> Result<(), String> {
        self.text_bytes += text.len();
        ensure(self.text_bytes <= MAX_TEXT_BYTES, format_args!("its fixed text is above {} KiB", MAX_TEXT_BYTES >> 10))
    }
}

fn check_triggers(triggers: &[String], tags: &[Tag]) -> Result<(), String> {
    for Tag { begin, .. } in tags {
        let matching = triggers.iter().filter(|trigger| begin.starts_with(*trigger)).count();
        ensure(matching == 1, format_args!("the tag `{begin}` must begin with exactly one of the triggers"))?;
    }
    Ok(())
}
