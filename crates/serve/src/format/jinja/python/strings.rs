//! The methods of Python's `str` that `minijinja_contrib::pycompat` lacks, or has without all their arguments.

use minijinja::value::{Kwargs, Tuple, from_args};
use minijinja::{Error, State, Value};

use super::printing::is_printable;
use super::{invalid, slice_bounds};

/// The number of bytes for which MiniJinja charges one unit of fuel.
const BYTES_PER_STEP: usize = 64;

/// Calls a string method. Returns `None` if this module does not implement it.
pub(super) fn call(state: &mut State, text: &str, method: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    let all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,) = from_args(args)?;
            match method {
                "strip" => text.trim_matches(stripped(characters)).into(),
                "lstrip" => text.trim_start_matches(stripped(characters)).into(),
                _ => text.trim_end_matches(stripped(characters)).into(),
            }
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "split" | "rsplit" => split(state, text, method == "rsplit", args)?,
        "splitlines" => {
            let (keep_ends, named): (Option<bool>, Kwargs) = from_args(args)?;
            list(state, lines(text, keep_ends.or(named.get("keepends")?) == Some(true)))?.into()
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let around = |(before, after)| [before, separator, after];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, method, args)?,
        "center" | "ljust" | "rjust" | "zfill" => pad(state, text, method, args)?.into(),
        "expandtabs" => {
            let (size, named): (Option<usize>, Kwargs) = from_args(args)?;
            expand_tabs(state, text, size.or(named.get("tabsize")?).unwrap_or(8))?.into()
        }
        "title" => title(text).into(),
        "swapcase" => {
            let swap = |letter: char| match letter.is_lowercase() {
                true => letter.to_uppercase().to_string(),
                false => letter.to_lowercase().to_string(),
            };
            text.chars().map(swap).collect::<String>().into()
        }
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "istitle" => (text.contains(char::is_uppercase) && title(text) == text).into(),
        "isspace" => all(is_space).into(),
        "isdecimal" => all(|digit| digit.is_ascii_digit()).into(),
        "isprintable" => text.chars().all(is_printable).into(),
        "isidentifier" => {
            (all(|part| part.is_alphanumeric() || part == '_') && !text.starts_with(char::is_numeric)).into()
        }
        "encode" => Value::from_bytes(text.into()),
        "format_map" => {
            let (values,): (&Value,) = from_args(args)?;
            let entry = |key: Value| Ok((key.to_string(), values.get_item(&key)?));
            let named = values.try_iter()?.map(entry).collect::<Result<Kwargs, Error>>()?;
            Value::from(text).call_method(state, "format", &[named.into()])?
        }
        _ => return Ok(None),
    }))
}

/// Python counts the four separators of ASCII as whitespace.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Which characters `strip` takes off, given its argument.
pub(super) fn stripped(characters: Option<&str>) -> impl Fn(char) -> bool {
    move |character| characters.map_or(is_space(character), |characters| characters.contains(character))
}

/// Collects a list, charging template fuel before each item is built, since a short text can split into very many.
fn list<'a>(state: &State, items: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    items.map(|item| state.consume_fuel(1).map(|()| item.into())).collect()
}

fn split(state: &State, text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator, max_splits, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let max_splits = max_splits.or(named.get("maxsplit")?);
    let max_parts = max_splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
    let mut parts = match separator.or(named.get("sep")?) {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_end => list(state, text.rsplitn(max_parts, separator))?,
        Some(separator) => list(state, text.splitn(max_parts, separator))?,
        None => list(state, words(text, max_parts, from_end))?,
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into())
}

/// Splits on whitespace into at most `max_words` items. The last item holds all the remaining text.
fn words(mut rest: &str, max_words: usize, from_end: bool) -> impl Iterator<Item = &str> {
    (1..=max_words).map_while(move |count| {
        let trimmed = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = match from_end {
            _ if count == max_words => None,
            true => trimmed.rsplit_once(is_space).map(|(before, word)| (word, before)),
            false => trimmed.split_once(is_space),
        };
        let (word, remaining) = cut.unwrap_or((trimmed, ""));
        rest = remaining;
        (!word.is_empty()).then_some(word)
    })
}

fn lines(mut rest: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        let text_end = rest.find(BREAKS).unwrap_or(rest.len());
        let break_len = if rest[text_end..].starts_with("\r\n") { 2 } else { 1 };
        let (line, later) = rest.split_at(rest.ceil_char_boundary(text_end + break_len));
        rest = later;
        (!line.is_empty()).then(|| if keep_ends { line } else { &line[..text_end] })
    })
}

/// The methods that look for something in `text[start:end]`. Positions are in characters.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
    let bounds = slice_bounds(text.chars().count(), start, end);
    let offset = |index: usize| text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
    let start_offset = offset(bounds.start);
    let end_offset = if end.is_some() { offset(bounds.end) } else { text.len() };
    let slice = (bounds.start <= bounds.end).then(|| &text[start_offset..end_offset]);
    let not_text = || invalid(format!("`{method}` takes a string"));

    if matches!(method, "startswith" | "endswith") {
        let choices = if wanted.as_str().is_some() { vec![wanted.clone()] } else { wanted.try_iter()?.collect() };
        let choices = choices.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or_else(not_text)?;
        let fits = |slice: &str, choice| {
            if method == "startswith" { slice.starts_with(choice) } else { slice.ends_with(choice) }
        };
        return Ok(slice.is_some_and(|slice| choices.into_iter().any(|choice| fits(slice, choice))).into());
    }
    let wanted = wanted.as_str().ok_or_else(not_text)?;
    let found = match method {
        "count" => return Ok(slice.map_or(0, |slice| slice.matches(wanted).count()).into()),
        "find" | "index" => slice.and_then(|slice| slice.find(wanted)),
        _ => slice.and_then(|slice| slice.rfind(wanted)),
    };
    match found {
        Some(found) => Ok(text[..start_offset + found].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

fn pad(state: &State, text: &str, method: &str, args: &[Value]) -> Result<String, Error> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    let width = usize::try_from(width).unwrap_or(0);
    let missing = width.saturating_sub(text.chars().count());
    state.consume_fuel((missing / BYTES_PER_STEP) as u64)?;
    if method == "zfill" {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        return Ok(format!("{sign}{}{digits}", "0".repeat(missing)));
    }
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        // As in Python, the odd padding character goes on the left only if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    let fill = fill.unwrap_or(' ').to_string();
    Ok(format!("{}{text}{}", fill.repeat(before), fill.repeat(missing - before)))
}

fn expand_tabs(state: &State, text: &str, tab_size: usize) -> Result<String, Error> {
    state.consume_fuel((text.matches('\t').count().saturating_mul(tab_size) / BYTES_PER_STEP) as u64)?;
    let mut expanded = String::new();
    let mut column = 0_usize;
    for character in text.chars() {
        if character == '\t' {
            let spaces = column.checked_rem(tab_size).map_or(0, |past_stop| tab_size - past_stop);
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}

/// Unlike Jinja's filter of that name, it starts a word after anything that is not a letter.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut follows_letter = false;
    for character in text.chars() {
        if follows_letter {
            titled.extend(character.to_lowercase());
        } else {
            titled.extend(character.to_uppercase());
        }
        follows_letter = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
