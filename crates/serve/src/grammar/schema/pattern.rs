//! Converts a schema's `pattern` into whole-string regexes, for raw text and for JSON and Python string literals.

use std::fmt::Write;

use llguidance::derivre::RegexAst;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use crate::grammar::work::WorkLimit;

/// Each Unicode class takes kilobytes once parsed, and folding the case of a class takes up to milliseconds.
const MAX_COSTLY_CLASSES: usize = 1000;
const STEPS_PER_COSTLY_CLASS: usize = 200;
/// The characters that have an escape of two characters. The other control characters are written as `\u00XX`.
const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\'', "'"), ('\\', r"\\"), ('\n', "n"), ('\r', "r"), ('\t', "t"), ('\x08', "b"), ('\x0c', "f")];

/// How the characters of a string are written in a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    Raw,
    /// With only the escapes that JSON requires. Each character has one spelling, so negated patterns still work.
    Json,
    /// Like `Json`, but inside Python's single quotes, where `'` is escaped and `"` is not.
    SingleQuoted,
}

/// A conjunction of regexes over a whole string. At least one of them is a positive match.
pub(super) struct Pattern(Vec<Condition>);

struct Condition {
    must_match: bool,
    raw: String,
    json: String,
    single_quoted: String,
}

/// Refuses regexes that would take too long or too much memory to parse. It goes by their text, so it may overcount.
pub(in crate::grammar) fn count_costly_classes(regexes: &str) -> Result<usize, String> {
    let count = |texts: &[&str]| texts.iter().map(|text| regexes.matches(text).count()).sum::<usize>();
    let has_flag_i = |text: &str| text.chars().take_while(|flag| "imslux-RU".contains(*flag)).any(|flag| flag == 'i');
    let folds_case = regexes.split("(?").skip(1).chain(regexes.split('/').skip(1)).any(has_flag_i);
    let mut classes = count(&[r"\p", r"\P", r"\w", r"\W"]);
    if folds_case {
        // Folding visits every character of a range, which matters only if the range reaches far past ASCII.
        let is_high = |end: &&str| match end.strip_prefix(r"\x{") {
            Some(hex) => hex.bytes().take(4).all(|digit| digit.is_ascii_hexdigit()),
            None => end.starts_with(r"\u") || end.starts_with(r"\U") || end.starts_with(|end: char| !end.is_ascii()),
        };
        classes +=
            count(&[r"\S", r"\D", "[[^"]) + regexes.split('-').skip(1).map(str::trim_start).filter(is_high).count();
    }
    if classes > MAX_COSTLY_CLASSES {
        return Err(format!("it has more than {MAX_COSTLY_CLASSES} Unicode or case-insensitive character classes"));
    }
    Ok(classes)
}

impl Pattern {
    /// The inner error says why the pattern cannot be enforced.
    ///
    /// As in JSON Schema, a match may be anywhere in the string, and `\d` and `\w` are ASCII.
    pub(super) fn parse(source: &str, work: &WorkLimit<'_>) -> Result<Result<Self, String>, String> {
        work.spend_bytes(source.len())?;
        let source = llguidance::regex_to_lark(&with_literal_classes(source), "dw");
        match count_costly_classes(&source) {
            Ok(classes) => work.spend(classes * STEPS_PER_COSTLY_CLASS)?,
            Err(cause) => return Ok(Err(cause)),
        }
        let mut conditions = Vec::new();
        for (must_match, regex) in split_lookaheads(&source) {
            let condition = match Condition::parse(must_match, &regex) {
                Ok(condition) => condition,
                Err(cause) => return Ok(Err(cause)),
            };
            work.spend(regex.len())?;
            work.spend_bytes(condition.raw.len() + condition.json.len())?;
            conditions.push(condition);
        }
        Ok(Ok(Self(conditions)))
    }

    /// Matches just these texts.
    pub(super) fn one_of(texts: &[&str]) -> Self {
        let spell = |spelling: Spelling| {
            let options: Vec<String> = texts.iter().map(|text| spelling.text(text)).collect();
            format!("(?:{})", options.join("|"))
        };
        Self(vec![Condition {
            must_match: true,
            raw: spell(Spelling::Raw),
            json: spell(Spelling::Json),
            single_quoted: spell(Spelling::SingleQuoted),
        }])
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|condition| condition.raw.len()).sum()
    }

    pub(super) fn ast(&self) -> RegexAst {
        let conditions = self.0.iter().map(|condition| {
            let regex = RegexAst::Regex(condition.raw.clone());
            if condition.must_match { regex } else { RegexAst::Not(Box::new(regex)) }
        });
        RegexAst::And(conditions.collect())
    }

    /// The body of a Lark terminal.
    pub(super) fn terminal(&self, spelling: Spelling) -> String {
        let conditions = self.0.iter().map(|condition| {
            let regex = match spelling {
                Spelling::Raw => &condition.raw,
                Spelling::Json => &condition.json,
                Spelling::SingleQuoted => &condition.single_quoted,
            };
            format!("{}/(?:{regex})/", if condition.must_match { "" } else { "~" })
        });
        conditions.collect::<Vec<_>>().join(" & ")
    }
}

impl Condition {
    fn parse(must_match: bool, regex: &str) -> Result<Self, String> {
        let tree = regex_syntax::parse(regex).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            other => other.to_string(),
        })?;
        let spell = |spelling: Spelling| {
            let mut regex = String::new();
            spelling.write(&tree, Edge::Open, Edge::Open, &mut regex).map(|()| regex)
        };
        Ok(Self {
            must_match,
            raw: spell(Spelling::Raw)?,
            json: spell(Spelling::Json)?,
            single_quoted: spell(Spelling::SingleQuoted)?,
        })
    }
}

/// Escapes characters that are literal in a JavaScript character class but mean a nested class or a set operation in
/// Rust. Pydantic and custom tools use Rust's syntax, so a regex that clearly uses it is left unchanged.
fn with_literal_classes(regex: &str) -> String {
    if ["[[:", "&&[", "--[", "~~["].iter().any(|sign| regex.contains(sign)) {
        return regex.into();
    }
    let mut escaped = String::with_capacity(regex.len());
    let mut is_in_class = false;
    let mut rest = regex;
    while let Some(character) = rest.chars().next() {
        let mut length = character.len_utf8();
        match character {
            '\\' => length = rest.ceil_char_boundary(2),
            '[' if !is_in_class && rest.starts_with("[^]") && !rest[3..].contains(']') => {
                escaped += "(?s:.)";
                rest = &rest[3..];
                continue;
            }
            '[' if !is_in_class => is_in_class = true,
            ']' => is_in_class = false,
            '[' | '&' | '~' if is_in_class => escaped.push('\\'),
            '-' if is_in_class && escaped.ends_with('-') && !escaped.ends_with(r"\-") => escaped.push('\\'),
            _ => {}
        }
        escaped += &rest[..length];
        rest = &rest[length..];
    }
    escaped
}

/// Splits `^(?!a)(?=b)c` into `^a`, which must not match, and `^b` and `^c`, which must. Pydantic and Zod write such
/// patterns for decimals, e-mail addresses and host names. Any other lookaround stays, and will not parse.
fn split_lookaheads(source: &str) -> Vec<(bool, String)> {
    let whole = || vec![(true, source.to_owned())];
    let Some(mut rest) = source.strip_prefix('^') else { return whole() };
    let mut regexes = Vec::new();
    while let Some(inside) = rest.strip_prefix("(?!").or(rest.strip_prefix("(?=")) {
        let Some(end) = find_outside_groups(inside, ')') else { return whole() };
        let lookahead = &inside[..end];
        regexes.push((rest.starts_with("(?="), format!("^(?:{})", lookahead.strip_prefix('^').unwrap_or(lookahead))));
        rest = &inside[end + 1..];
    }
    // The lookaheads would hold for only the first alternative.
    if find_outside_groups(rest, '|').is_some() || rest.starts_with(['*', '+', '?', '{']) {
        return whole();
    }
    regexes.push((true, format!("^{rest}")));
    regexes
}

/// Where `wanted` first stands in a regex, outside its groups and classes.
fn find_outside_groups(regex: &str, wanted: char) -> Option<usize> {
    let mut groups = 0_usize;
    let mut classes = 0_usize;
    let mut characters = regex.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '[' => classes += 1,
            ']' => classes = classes.saturating_sub(1),
            _ if classes > 0 => {}
            _ if character == wanted && groups == 0 => return Some(at),
            '(' => groups += 1,
            ')' => groups = groups.saturating_sub(1),
            _ => {}
        }
    }
    None
}

/// What lies on one side of a subexpression of a regex.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Edge {
    /// More of the regex.
    Inside,
    /// The regex's own end, beyond which the string may have any text.
    Open,
    /// The string's end, since there is an anchor.
    Anchored,
}

impl Edge {
    /// The edge once an anchor has been met on this side.
    fn anchored(self) -> Result<Self, String> {
        if self == Self::Inside { Err("it has an anchor in its middle".into()) } else { Ok(Self::Anchored) }
    }
}

/// A regex for one character. It means the same inside a class, and between Lark's slashes.
fn escape(character: char) -> String {
    if character.is_ascii_alphanumeric() { character.into() } else { format!(r"\x{{{:x}}}", u32::from(character)) }
}

impl Spelling {
    pub(super) fn any_character(self) -> String {
        let mut regex = String::new();
        self.write_class(&ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]), &mut regex);
        regex
    }

    /// The text as it stands between its quotes.
    pub(super) fn spell(self, text: &str) -> String {
        match self {
            Self::Raw => text.into(),
            Self::Json => {
                let quoted = serde_json::Value::from(text).to_string();
                quoted[1..quoted.len() - 1].into()
            }
            Self::SingleQuoted => {
                let pieces = text.split('"').map(|piece| Self::Json.spell(piece).replace('\'', r"\'"));
                Vec::from_iter(pieces).join("\"")
            }
        }
    }

    /// A regex for exactly this text.
    fn text(self, text: &str) -> String {
        self.spell(text).chars().map(escape).collect()
    }

    fn write(self, tree: &Hir, mut start: Edge, mut end: Edge, out: &mut String) -> Result<(), String> {
        match tree.kind() {
            HirKind::Capture(group) => self.write(&group.sub, start, end, out),
            HirKind::Look(Look::Start) => self.write(&Hir::empty(), start.anchored()?, end, out),
            HirKind::Look(Look::End) => self.write(&Hir::empty(), start, end.anchored()?, out),
            HirKind::Alternation(options) => {
                for (index, option) in options.iter().enumerate() {
                    *out += if index == 0 { "(?:" } else { "|" };
                    self.write(option, start, end, out)?;
                }
                *out += ")";
                Ok(())
            }
            HirKind::Concat(pieces) => {
                let mut pieces = pieces.as_slice();
                while pieces.len() > 1 && *pieces[0].kind() == HirKind::Look(Look::Start) {
                    start = start.anchored()?;
                    pieces = &pieces[1..];
                }
                while pieces.len() > 1 && *pieces[pieces.len() - 1].kind() == HirKind::Look(Look::End) {
                    end = end.anchored()?;
                    pieces = &pieces[..pieces.len() - 1];
                }
                for (index, piece) in pieces.iter().enumerate() {
                    let before = if index == 0 { start } else { Edge::Inside };
                    let after = if index + 1 == pieces.len() { end } else { Edge::Inside };
                    self.write(piece, before, after, out)?;
                }
                Ok(())
            }
            _ => {
                self.write_edge(start, out);
                self.write_atom(tree, out)?;
                self.write_edge(end, out);
                Ok(())
            }
        }
    }

    fn write_edge(self, edge: Edge, out: &mut String) {
        if edge == Edge::Open {
            *out += &self.any_character();
            *out += "*";
        }
    }

    /// Writes a piece in which no anchor may be.
    fn write_atom(self, tree: &Hir, out: &mut String) -> Result<(), String> {
        const NOT_TEXT: &str = "it matches bytes that are not text";
        match tree.kind() {
            HirKind::Empty => {}
            HirKind::Literal(literal) => *out += &self.text(str::from_utf8(&literal.0).map_err(|_| NOT_TEXT)?),
            HirKind::Class(Class::Unicode(class)) => self.write_class(class, out),
            HirKind::Class(Class::Bytes(class)) => self.write_class(&class.to_unicode_class().ok_or(NOT_TEXT)?, out),
            HirKind::Repetition(repetition) => {
                *out += "(?:";
                self.write(&repetition.sub, Edge::Inside, Edge::Inside, out)?;
                let max = repetition.max.map_or(String::new(), |max| max.to_string());
                let _ = write!(out, "){{{},{max}}}", repetition.min);
            }
            _ => return Err("it has a word boundary, or an anchor for a line".into()),
        }
        Ok(())
    }

    fn write_class(self, class: &ClassUnicode, out: &mut String) {
        let mut plain = class.clone();
        let mut escapes = Vec::new();
        if self != Self::Raw {
            let quote = if self == Self::Json { '"' } else { '\'' };
            let escaped = [('\0', '\x1f'), (quote, quote), ('\\', '\\')];
            let mut escaped = ClassUnicode::new(escaped.map(|(first, last)| ClassUnicodeRange::new(first, last)));
            plain.difference(&escaped);
            escaped.intersect(class);
            escapes = json_escapes(escaped.iter().flat_map(|range| range.start()..=range.end()));
        }
        let ranges = plain.iter().map(|range| match range.start() == range.end() {
            true => escape(range.start()),
            false => format!("{}-{}", escape(range.start()), escape(range.end())),
        });
        let ranges: String = ranges.collect();
        let plain = if ranges.is_empty() { r"[^\x00-\x{10FFFF}]".into() } else { format!("[{ranges}]") };
        *out += &if escapes.is_empty() { plain } else { format!("(?:{plain}|{})", escapes.join("|")) };
    }
}

/// Regexes for the JSON escapes of these characters, grouped by all but their last character.
fn json_escapes(characters: impl Iterator<Item = char>) -> Vec<String> {
    let mut groups = [r"\\", r"\\u000", r"\\u001"].map(|start| (start, String::new()));
    for character in characters {
        let code = character as usize;
        match SHORT_ESCAPES.iter().find(|(escaped, _)| *escaped == character) {
            Some((_, letter)) => groups[0].1 += letter,
            None => groups[1 + code / 16].1 += &format!("{:x}", code % 16),
        }
    }
    groups.iter().filter(|(_, ends)| !ends.is_empty()).map(|(start, ends)| format!("{start}[{ends}]")).collect()
}
