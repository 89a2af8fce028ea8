//! Prevents client text from being tokenized as the markers that structure a prompt.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError};

/// Inserted into a marker's text to keep the tokenizer from recognizing it. It consists of Unicode noncharacters, which
/// normal text does not contain, and is removed after added tokens have been split out. A client gains nothing by
/// sending it, since it is simply removed.
pub(crate) const ESCAPE: &str = "\u{fdd0}\u{fde7}\u{fdd9}";

/// The added tokens that only a chat format may write: the control tokens, and any others that delimit its turns.
pub(crate) struct Markers {
    ids: HashSet<u32>,
    /// Sorted, so that those which start alike are neighbours.
    texts: Vec<String>,
    longest_text: usize,
    finder: AhoCorasick,
    /// Finds the punctuation that markers open with, such as `<` and `|`.
    openers: AhoCorasick,
}

impl Markers {
    pub(super) fn new<'a>(tokens: impl Iterator<Item = (u32, &'a str)>) -> Result<Self, BuildError> {
        let (ids, mut texts): (HashSet<u32>, Vec<String>) = tokens.map(|(id, text)| (id, text.to_owned())).unzip();
        texts.sort_unstable();
        let mut openers: Vec<char> = texts.iter().flat_map(|text| text.chars().take(2)).collect();
        openers.retain(|&opener| !opener.is_alphanumeric() && !"_/".contains(opener));
        openers.sort_unstable();
        openers.dedup();
        let openers = AhoCorasick::new(openers.iter().map(char::to_string))?;
        let longest_text = texts.iter().map(String::len).max().unwrap_or(0);
        Ok(Self { ids, finder: AhoCorasick::new(&texts)?, texts, longest_text, openers })
    }

    pub(super) fn contains(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    /// Marks a client's text so that no marker is read in it, even after a template has put other text around it.
    pub(crate) fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let whole = self.locate(text).map(|found| found.start);
        let mut starts: Vec<usize> = whole.chain(self.cut_off_starts(text)).collect();
        if starts.is_empty() {
            return text.into();
        }
        starts.sort_unstable();
        starts.dedup();

        let mut escaped = String::with_capacity(text.len() + starts.len() * ESCAPE.len());
        let mut copied = 0;
        for start in starts {
            let after_first_character = text.ceil_char_boundary(start + 1);
            escaped += &text[copied..after_first_character];
            escaped += ESCAPE;
            copied = after_first_character;
        }
        escaped += &text[copied..];
        escaped.into()
    }

    /// A blunter [`escape`](Self::escape), after which no cutting and joining of the text makes a marker. It also
    /// hides what templates look for, such as `</think>`.
    pub(crate) fn escape_all<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut marked = String::with_capacity(text.len());
        self.openers.replace_all_with(text, &mut marked, |_, opener, marked| {
            marked.extend([opener, ESCAPE]);
            true
        });
        self.escape(&marked).into_owned().into()
    }

    /// How many of the text's characters [`escape_all`](Self::escape_all) puts an escape after.
    pub(crate) fn count_openers(&self, text: &str) -> usize {
        self.openers.find_iter(text).count()
    }

    /// The markers that are spelled in `text`, and not escaped.
    pub(crate) fn spelled_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.locate(text).filter(|found| !is_escaped(text, found)).map(|found| &text[found])
    }

    /// Where markers are spelled, in the order of their ends. They may overlap.
    pub(crate) fn locate<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> {
        self.finder.find_overlapping_iter(text).map(|found| found.range())
    }

    /// The offsets at which a suffix of the text is a prefix of a marker. Whatever follows the text once it is trimmed
    /// could complete that marker.
    fn cut_off_starts(&self, text: &str) -> impl Iterator<Item = usize> {
        let text = text.trim_end_matches(|character: char| character.is_whitespace() || character.is_control());
        (text.len().saturating_sub(self.longest_text)..text.len()).filter(move |&start| {
            // Skip markers that start like a word. Many JSON keys and roles end in a prefix of one, and an escape would
            // corrupt them.
            let Some(ending) = text.get(start..).filter(|ending| !ending.starts_with(char::is_alphanumeric)) else {
                return false;
            };
            let next = self.texts.partition_point(|marker| marker.as_str() <= ending);
            self.texts.get(next).is_some_and(|marker| marker.starts_with(ending))
        })
    }
}

/// Whether a one-character marker is escaped. An escape cannot go inside such a marker, so it follows it.
pub(super) fn is_escaped(text: &str, found: &Range<usize>) -> bool {
    text[found.end..].starts_with(ESCAPE) && text.ceil_char_boundary(found.start + 1) == found.end
}
