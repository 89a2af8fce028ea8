//! Lenient YAML parsing. An error names the line number and key, but never quotes the line, since it may hold a
//! password.

use anyhow::{anyhow, ensure};
use serde::de::DeserializeOwned;

use super::SettingError;
use super::spelling::as_digits;

/// Parses a file's single document, or returns `None` if it is empty. A stray `---` starts an empty document, which is
/// skipped.
///
/// A value of the wrong type is rewritten in its plain form, if it has one, and the file is parsed again. A setting
/// that expects text accepts any scalar, so a name such as `007` is left unchanged.
pub(super) fn parse<T: DeserializeOwned>(text: &str) -> anyhow::Result<Option<T>> {
    let mut text = text.to_owned();
    loop {
        let error = match serde_saphyr::from_multiple::<Option<T>>(&text) {
            Ok(documents) => {
                let mut documents = documents.into_iter().flatten();
                let first = documents.next();
                ensure!(documents.next().is_none(), "a `---` splits the settings into several documents; remove it");
                return Ok(first);
            }
            Err(error) => error,
        };
        let cause = error.without_snippet().to_string();
        let Some(location) = error.location() else { return Err(anyhow!(cause)) };
        let start = text.char_indices().nth(location.span().offset() as usize).map_or(text.len(), |(start, _)| start);
        let scalar = leading_scalar(&text[start..]);
        match plain_form(scalar, cause.contains("invalid bool")).filter(|plain| plain != scalar) {
            Some(plain) => text.replace_range(start..start + scalar.len(), &plain),
            None => return Err(explain(&text, location.line() as usize, Some(location.column() as usize), &cause)),
        }
    }
}

/// The single word or the quoted text that `text` starts with, with its quotes.
fn leading_scalar(text: &str) -> &str {
    let end = match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].find(quote).map(|inner_len| inner_len + 2),
        _ => text.find(|c: char| c.is_whitespace() || ",]}".contains(c)),
    };
    &text[..end.unwrap_or(text.len())]
}

/// How YAML spells a number, boolean or null that is written as `"8"`, `1e3`, `1000.0`, `'yes'` or Python's `None`.
fn plain_form(scalar: &str, wants_boolean: bool) -> Option<String> {
    let bare = scalar.trim_matches(['"', '\'', ' ']);
    let is_boolean = ["true", "false", "yes", "no", "on", "off"].iter().any(|word| word.eq_ignore_ascii_case(bare));
    match as_digits(bare) {
        Some(digits) if wants_boolean && digits == "0" => Some("false".into()),
        Some(digits) if wants_boolean && digits == "1" => Some("true".into()),
        Some(digits) => Some(digits),
        None if scalar == "None" => Some("null".into()),
        None if is_boolean || bare.parse::<f64>().is_ok() => Some(bare.into()),
        None => None,
    }
}

/// Adds the line to an error about a key. If that line has a typing mistake such as a tab, the mistake is reported
/// instead.
pub(super) fn with_line(text: &str, error: SettingError) -> anyhow::Error {
    match line_of(text, &error.key) {
        Some(number) => explain(text, number, None, &error.to_string()),
        None => error.into(),
    }
}

/// The number of the line that has the key at this dotted path.
pub(super) fn line_of(text: &str, path: &str) -> Option<usize> {
    let has_key = |line: &str, name: &str| {
        let code = line.split('#').next().unwrap_or_default();
        code.split(['{', ','])
            .any(|entry| entry.split(':').next().is_some_and(|key| key.trim().trim_matches(['"', '\'']) == name.trim()))
    };
    let find = |from: usize, name| Some(from + text.lines().skip(from).position(|line| has_key(line, name))?);
    path.split('.').try_fold(0, find).map(|index| index + 1)
}

fn explain(text: &str, number: usize, column: Option<usize>, cause: &str) -> anyhow::Error {
    let line = text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
    let (indent, entry) = line.split_at(line.len() - line.trim_start().len());
    // A line in braces has several keys.
    let passed = line.chars().take(column.unwrap_or(0)).filter(|c| ['{', ','].contains(c)).count();
    let key = entry.split(['{', ',']).nth(passed).and_then(|entry| Some(entry.split_once(':')?.0.trim()));
    let key = key.filter(|key| key.chars().all(|c| c.is_alphanumeric() || c == '_'));
    let cause = if indent.contains('\t') {
        "it is indented with a tab, and YAML allows only spaces"
    } else if line.split(['"', '\'']).next().is_some_and(|bare| bare.contains('\u{a0}')) {
        "it has a no-break space (U+00A0), as text copied from a web page may; type a plain one"
    } else if entry.starts_with("```") {
        "this is a Markdown fence; remove it"
    } else {
        &in_plain_words(cause.rsplit_once(" at line ").map_or(cause, |(cause, _)| cause))
    };
    anyhow!("line {number}{}: {cause}", key.map(|key| format!(" ({key})")).unwrap_or_default())
}

fn in_plain_words(cause: &str) -> String {
    let rewordings = [
        ("invalid u", "expected a whole number that is not negative, nor too large"),
        ("invalid f", "expected a number"),
        ("invalid bool", "expected true or false"),
        ("expected mapping start", "expected keys, each as `key: value`"),
        ("duplicate", "this key is there twice; remove one"),
    ];
    let quoted = cause.split('`').enumerate().map(|(index, part)| match part.split_once(':') {
        // A value that continues onto the next line would make the error quote that line's value too.
        Some((start, _)) if index % 2 == 1 && !part.contains(": ") => start,
        _ => part,
    });
    let plain = rewordings.into_iter().find(|(jargon, _)| cause.contains(jargon));
    plain.map_or_else(|| quoted.collect::<Vec<_>>().join("`"), |(_, plain)| plain.into())
}
