//! Finding stop strings in text that arrives in pieces.

use std::sync::Arc;

/// A job's stop strings, which its choices share. None is empty.
#[derive(Clone)]
pub(crate) struct StopStrings(Arc<[StopString]>);

impl From<Vec<String>> for StopStrings {
    fn from(texts: Vec<String>) -> Self {
        Self(texts.into_iter().filter(|text| !text.is_empty()).map(StopString::new).collect())
    }
}

/// A string with its Knuth-Morris-Pratt table, so that a byte of output costs the same however long the string is.
struct StopString {
    text: String,
    /// Entry `i` is the length of the longest proper prefix of `text[..=i]` that is also its suffix.
    fallbacks: Vec<usize>,
}

impl StopString {
    fn new(text: String) -> Self {
        let mut stop = Self { fallbacks: vec![0; text.len()], text };
        for index in 1..stop.text.len() {
            stop.fallbacks[index] = stop.advance(stop.fallbacks[index - 1], stop.text.as_bytes()[index]);
        }
        stop
    }

    /// Advances the match by one byte. `matched` and the result are the length of the longest prefix of this string
    /// that the output ends with.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        let bytes = self.text.as_bytes();
        while matched > 0 && bytes[matched] != byte {
            matched = self.fallbacks[matched - 1];
        }
        matched + usize::from(bytes[matched] == byte)
    }
}

/// Withholds text that could begin a stop string. What it finds does not depend on how the text is cut up.
pub(crate) struct StopMatcher {
    stops: StopStrings,
    /// For each stop string, how many of its bytes `held` ends with. That is never all of them.
    matched: Vec<usize>,
    keep_stop: bool,
    held: String,
}

impl StopMatcher {
    pub(crate) fn new(stops: StopStrings, keep_stop: bool) -> Self {
        Self { matched: vec![0; stops.0.len()], stops, keep_stop, held: String::new() }
    }

    /// Returns the text that is now safe to output, and the stop string that ended it, if any.
    ///
    /// The first stop string to complete wins, and the longest wins a tie. A match that completes while `armed` is
    /// false is ignored.
    pub(crate) fn push(&mut self, text: &str, armed: bool) -> (String, Option<String>) {
        let old_len = self.held.len();
        self.held.push_str(text);

        for (offset, byte) in text.bytes().enumerate() {
            let mut completed = "";
            for (stop, matched) in self.stops.0.iter().zip(&mut self.matched) {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.text.len() {
                    *matched = stop.fallbacks[*matched - 1];
                    completed = std::cmp::max_by_key(completed, &stop.text, |text| text.len());
                }
            }
            if armed && !completed.is_empty() {
                let stop = completed.to_owned();
                let end = old_len + offset + 1;
                self.held.truncate(if self.keep_stop { end } else { end - stop.len() });
                return (self.flush(), Some(stop));
            }
        }

        let safe = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        (self.held.drain(..safe).collect(), None)
    }

    /// Releases the withheld text.
    pub(crate) fn flush(&mut self) -> String {
        self.matched.fill(0);
        std::mem::take(&mut self.held)
    }
}
