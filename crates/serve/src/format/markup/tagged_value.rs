//! One argument's value, between its tags.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::call_reader::{write_arguments, write_string_piece};
use super::json::Nesting;
use super::scanner::Scanner;
use crate::grammar::{ArgumentTags, ValueKinds};

/// Where a name is quoted, a model may use either of these, or none.
pub(super) const QUOTES: [char; 2] = ['"', '\''];

/// A value that is being read. A string is streamed, and any other value is gathered until its end.
pub(super) struct TaggedValue {
    tags: &'static ArgumentTags,
    kinds: ValueKinds,
    /// Whether any line break after the opening tag has been passed over.
    has_started: bool,
    pub(super) gathered: String,
    may_nest: bool,
    /// How far into an array or an object `gathered` is, if it starts as one.
    nesting: Nesting,
    /// A closing tag and the whitespace after it, held back. An XML value can contain such tags too, so the tag ends
    /// the value only if one of the call's own tags follows.
    closing: Option<String>,
    /// The name after an opening tag inside the value, as far as it has been read.
    next_name: Option<String>,
}

impl TaggedValue {
    pub(super) fn new(tags: &'static ArgumentTags, kinds: ValueKinds) -> Self {
        Self {
            tags,
            may_nest: kinds.may_be_array_or_object(),
            kinds,
            has_started: tags.close_on_new_line.is_none(),
            gathered: String::new(),
            nesting: Nesting::default(),
            closing: None,
            next_name: None,
        }
    }

    /// Consumes the available input. Returns `None` until the value ends, and then the marker that ended it.
    ///
    /// `is_to_come` says whether a name is a declared argument that has not been written yet.
    pub(super) fn read(
        &mut self,
        input: &mut Scanner,
        parts: &mut Vec<Part>,
        is_to_come: impl Fn(&str) -> bool,
    ) -> Option<&'static str> {
        let tags = self.tags;
        if !self.has_started {
            input.peek()?;
            input.next_if(|next| next == '\n');
            self.has_started = true;
        }
        loop {
            if let Some(closing) = &mut self.closing {
                *closing += &input.take_while(char::is_whitespace);
                if input.starts_with_any(tags.after_close)? {
                    self.finish(parts);
                    return Some(tags.close);
                }
                // The tag was part of the value. The whitespace after it may lead up to the real one.
                let closing = self.closing.take().unwrap_or_default();
                let tag = closing.trim_end();
                input.put_back(&closing[tag.len()..]);
                self.push(tag, parts);
            }
            if let Some(name) = &mut self.next_name {
                *name += &input.take_while(|character| is_in_name(character, tags));
                let is_next_argument = tags.name_end.starts_with(input.peek()?) && is_to_come(unquoted(name, tags));
                let tag = format!("{}{name}", tags.abrupt_open);
                self.next_name = None;
                if is_next_argument {
                    input.put_back(&tag);
                    self.finish(parts);
                    return Some(tags.abrupt_open);
                }
                self.push(&tag, parts);
            }
            let ends = [tags.close_on_new_line, Some(tags.close), Some(tags.abrupt_open), tags.abrupt_end];
            let (text, end) = input.until(&ends.map(|end| end.unwrap_or(tags.close)));
            self.push(&text, parts);
            match end? {
                // A JSON string holds no line break, but it may hold a tag.
                tag if self.nesting.in_string && !tag.starts_with('\n') => self.push(tag, parts),
                tag if Some(tag) == tags.abrupt_end => {
                    self.finish(parts);
                    return Some(tag);
                }
                tag if tag == tags.abrupt_open => self.next_name = Some(String::new()),
                tag => self.closing = Some(tag.into()),
            }
        }
    }

    /// The model has ended its reply inside the value. `rest` is the text that was held back.
    pub(super) fn end(&mut self, rest: &str, parts: &mut Vec<Part>) {
        if let Some(name) = self.next_name.take() {
            self.push(&format!("{}{name}", self.tags.abrupt_open), parts);
        }
        if self.closing.is_none() {
            let before_end = self.tags.end.and_then(|end| rest.strip_suffix(end)?.strip_suffix('\n'));
            self.push(before_end.unwrap_or(rest), parts);
        }
        self.finish(parts);
    }

    fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        if self.kinds.is_only_text() {
            return write_string_piece(text, parts);
        }
        self.gathered += text;
        if self.gathered.starts_with(['[', '{']) && self.may_nest {
            for character in text.chars() {
                self.nesting.push(character);
            }
        }
    }

    fn finish(&mut self, parts: &mut Vec<Part>) {
        let json = if self.kinds.is_only_text() { "\"".into() } else { self.kinds.to_json(&self.gathered) };
        write_arguments(&json, parts);
    }
}

/// Whether the character can be part of a name, or of the quotes around it.
pub(super) fn is_in_name(character: char, tags: &ArgumentTags) -> bool {
    Tool::is_name_character(character) || (!tags.quote.is_empty() && QUOTES.contains(&character))
}

pub(super) fn unquoted<'a>(name: &'a str, tags: &ArgumentTags) -> &'a str {
    let inside = QUOTES.iter().find_map(|&quote| name.strip_prefix(quote)?.strip_suffix(quote));
    inside.filter(|_| !tags.quote.is_empty()).unwrap_or(name)
}
