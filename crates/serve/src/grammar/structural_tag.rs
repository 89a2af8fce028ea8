//! Writes the rules of a structural tag.
//!
//! llguidance's lexemes are greedy, so free text would never end by itself. It is therefore written together with the marker that follows
//! it, as one lazy lexeme. That is why each function here is told the `end` that comes next, which may be empty.

use std::collections::BTreeMap;
use std::ops::Range;

use hilt_protocol::conversation::ResponseFormat;
use hilt_protocol::openai::structural_tag::{Format, GrammarSyntax, Tag};

use super::literal;
use crate::text::Tokenizer;

/// What the writer needs of the grammar that it adds to. Each method gives an expression.
pub(super) trait Rules {
    /// Any one of `options`.
    fn any_of(&mut self, options: Vec<String>) -> String;
    /// A terminal for text that holds none of `markers`.
    fn free_text(&mut self, markers: &[&str]) -> String;
    /// One lexeme with this body. A lazy one ends at its first match.
    fn lexeme(&mut self, body: &str, is_lazy: bool) -> String;
    /// A schema or grammar that the client supplied.
    fn part(&mut self, format: &ResponseFormat) -> String;
}

/// An expression for the texts that `format` allows. Control tokens that are spelled in its fixed text are those tokens.
pub(super) fn write(format: &Format, tokenizer: &Tokenizer, rules: &mut dyn Rules) -> String {
    Writer { tokenizer, rules }.format(format, "")
}

/// Whether `format` may end in text that could run over the marker which follows it. A regex such as `.+` does, as free text does.
fn runs_to_marker(format: &Format) -> bool {
    match format {
        Format::Regex { .. } => true,
        Format::Sequence { elements } => elements.last().is_some_and(runs_to_marker),
        Format::Or { elements } => elements.iter().any(runs_to_marker),
        Format::Optional { content } => runs_to_marker(content),
        other => other.is_open(),
    }
}

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: &'a mut dyn Rules,
}

struct Triggered<'a> {
    triggers: &'a [String],
    tags: &'a [Tag],
    excludes: &'a [String],
    at_least_one: bool,
    stop_after_first: bool,
}

impl Writer<'_> {
    /// `format`, and then `end`.
    fn format(&mut self, format: &Format, end: &str) -> String {
        if !runs_to_marker(format) && !end.is_empty() {
            return format!("{} {}", self.format(format, ""), self.spell(end));
        }
        match format {
            Format::ConstString { value } => self.spell(value),
            Format::JsonSchema { json_schema, .. } => self.rules.part(&ResponseFormat::JsonSchema {
                name: None,
                description: None,
                schema: json_schema.clone(),
            }),
            Format::Regex { pattern } => self.regex_until(pattern, end),
            Format::Grammar { grammar, syntax } => self.rules.part(&match syntax {
                GrammarSyntax::Ebnf => ResponseFormat::Ebnf(grammar.clone()),
                GrammarSyntax::Lark => ResponseFormat::Lark(grammar.clone()),
            }),
            Format::AnyText { excludes, .. } => {
                let text = self.rules.free_text(&Vec::from_iter(excludes.iter().map(String::as_str)));
                self.text_until(&text, end)
            }
            Format::Sequence { elements } => self.sequence(elements, end),
            Format::Or { elements } => {
                let options = elements.iter().map(|element| self.format(element, end)).collect();
                self.rules.any_of(options)
            }
            Format::Optional { content } => {
                let options = vec![self.format(content, end), self.spell(end)];
                self.rules.any_of(options)
            }
            Format::Star { content } => format!("({})*", self.format(content, "")),
            Format::Plus { content } => format!("({})+", self.format(content, "")),
            Format::Repeat { max: 0, .. } => literal(""),
            Format::Repeat { content, min, max: -1 } => format!("({}){{{min},}}", self.format(content, "")),
            Format::Repeat { content, min, max } => format!("({}){{{min},{max}}}", self.format(content, "")),
            Format::Tag(tag) => format!("{} {}", self.spell(&tag.begin), self.rest_of_tag(tag, end)),
            &Format::TriggeredTags { ref triggers, ref tags, ref excludes, at_least_one, stop_after_first } => {
                self.triggered(&Triggered { triggers, tags, excludes, at_least_one, stop_after_first }, end)
            }
            Format::TagsWithSeparator { tags, separator, at_least_one, stop_after_first } => {
                let options =
                    tags.iter().map(|tag| format!("{} {}", self.spell(&tag.begin), self.rest_of_tag(tag, "")));
                let options = options.collect();
                let tag = self.rules.any_of(options);
                let more =
                    if *stop_after_first { String::new() } else { format!("({} {tag})*", self.spell(separator)) };
                format!("({tag} {more}){}", if *at_least_one { "" } else { "?" })
            }
        }
    }

    /// An open-ended element consumes the opening of the next element, so that opening is not written again.
    fn sequence(&mut self, elements: &[Format], end: &str) -> String {
        let mut written = Vec::new();
        let mut is_opened = false;
        for (index, element) in elements.iter().enumerate() {
            let next_opening = elements.get(index + 1).map(|next| next.opening().filter(|_| runs_to_marker(element)));
            let own_end = next_opening.map_or(end, Option::unwrap_or_default);
            written.push(match element {
                Format::Tag(tag) if is_opened => self.rest_of_tag(tag, own_end),
                _ if is_opened => self.spell(own_end),
                _ => self.format(element, own_end),
            });
            is_opened = next_opening.flatten().is_some();
        }
        self.rules.any_of(vec![written.join(" ")])
    }

    /// A tag's content and its own end, and then `end`.
    fn rest_of_tag(&mut self, tag: &Tag, end: &str) -> String {
        let own_ends = tag.end.all().into_iter();
        if !runs_to_marker(&tag.content) {
            let content = self.format(&tag.content, "");
            let ends = own_ends.map(|own| self.spell(&format!("{own}{end}"))).collect();
            return format!("{content} {}", self.rules.any_of(ends));
        }
        let options = own_ends.map(|own| match own {
            "" => self.format(&tag.content, end),
            _ => format!("{} {}", self.format(&tag.content, own), self.spell(end)),
        });
        let options = options.collect();
        self.rules.any_of(options)
    }

    fn triggered(&mut self, format: &Triggered<'_>, end: &str) -> String {
        let markers = Vec::from_iter(format.triggers.iter().chain(format.excludes).map(String::as_str));
        let text = self.rules.free_text(&markers);

        let mut rests_by_trigger: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for tag in format.tags {
            let (trigger, rest_of_begin) = self.split_after_trigger(&tag.begin, format.triggers);
            let rest = format!("{} {}", self.spell(rest_of_begin), self.rest_of_tag(tag, ""));
            rests_by_trigger.entry(trigger).or_default().push(rest);
        }
        let mut tags_at_once = Vec::new();
        let mut tags_after_text = Vec::new();
        for (trigger, rests) in rests_by_trigger {
            let rest = self.rules.any_of(rests);
            tags_at_once.push(format!("{} {rest}", self.spell(trigger)));
            tags_after_text.push(format!("{} {rest}", self.text_until(&text, trigger)));
        }
        let tag_at_once = self.rules.any_of(tags_at_once);
        let tag_after_text = self.rules.any_of(tags_after_text);
        let last_text = self.text_until(&text, end);
        match (format.at_least_one, format.stop_after_first) {
            (true, true) => tag_at_once,
            (true, false) => format!("{tag_at_once} ({tag_after_text})* {last_text}"),
            (false, true) => format!("({tag_after_text} {} | {last_text})", self.spell(end)),
            (false, false) => format!("({tag_after_text})* {last_text}"),
        }
    }

    /// A trigger that ends inside a control token is lengthened to the end of that token.
    fn split_after_trigger<'t>(&self, begin: &'t str, triggers: &[String]) -> (&'t str, &'t str) {
        let len = triggers.iter().find(|trigger| begin.starts_with(*trigger)).map_or(0, String::len);
        let cut_token = self.control_tokens(begin).into_iter().find(|(place, _)| place.start < len && len < place.end);
        begin.split_at(cut_token.map_or(len, |(place, _)| place.end))
    }

    /// The terminal `text`, up to and including the first `marker`.
    fn text_until(&mut self, text: &str, marker: &str) -> String {
        match self.control_tokens(marker).first() {
            None if marker.is_empty() => text.into(),
            None => self.rules.lexeme(&format!("{text} {}", literal(marker)), true),
            // No text runs over a control token, so what comes before one need not be lazy.
            Some((place, _)) => {
                let (plain, rest) = marker.split_at(place.start);
                format!("{} {}", self.rules.lexeme(&format!("{text} {}", literal(plain)), false), self.spell(rest))
            }
        }
    }

    /// Text that matches `pattern`, up to and including the first `marker` that follows a match.
    fn regex_until(&mut self, pattern: &str, marker: &str) -> String {
        let plain_len = self.control_tokens(marker).first().map_or(marker.len(), |(place, _)| place.start);
        let (plain, rest) = marker.split_at(plain_len);
        let part = if plain.is_empty() {
            ResponseFormat::Regex(pattern.into())
        } else {
            let options = if rest.is_empty() { "[lazy]" } else { "" };
            let pattern = llguidance::regex_to_lark(pattern, "");
            ResponseFormat::Lark(format!("start: text\ntext{options}: TEXT\nTEXT: /{pattern}/ {}", literal(plain)))
        };
        format!("{} {}", self.rules.part(&part), self.spell(rest))
    }

    /// Exactly this text.
    fn spell(&self, text: &str) -> String {
        let mut pieces = Vec::new();
        let mut written = 0;
        for (place, id) in self.control_tokens(text) {
            pieces.push(literal(&text[written..place.start]));
            pieces.push(format!("<[{id}]>"));
            written = place.end;
        }
        pieces.push(literal(&text[written..]));
        pieces.join(" ")
    }

    /// Where control tokens are spelled in `text`, in order, with their ids.
    fn control_tokens(&self, text: &str) -> Vec<(Range<usize>, u32)> {
        let mut found: Vec<(Range<usize>, u32)> = Vec::new();
        for place in self.tokenizer.control_tokens().locate(text) {
            let overlaps = found.last().is_some_and(|(last, _)| place.start < last.end);
            if let Some(id) = self.tokenizer.control_id(&text[place.clone()]).filter(|_| !overlaps) {
                found.push((place, id));
            }
        }
        found
    }
}
