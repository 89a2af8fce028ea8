//! Finding stop strings in text that arrives in pieces.

use std::sync::Arc;

/// Withholds text that could begin a stop string. What it finds does not depend on how the text is cut up.
pub(crate) struct StopMatcher {
    /// None is empty.
    stops: Arc<[String]>,
    keep_stop: bool,
    held: String,
}

impl StopMatcher {
    pub(crate) fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, held: String::new() }
    }

    /// Gives the text that is now safe to show, and the stop string that ended it, if one did.
    ///
    /// A stop string that is completed while not `armed` is let through.
    pub(crate) fn push(&mut self, text: &str, armed: bool) -> (String, Option<String>) {
        let old_len = self.held.len();
        self.held.push_str(text);

        // The first to be completed wins, and of those the longest.
        let found = self.stops.iter().filter(|_| armed).filter_map(|stop| {
            let from = self.held.ceil_char_boundary((old_len + 1).saturating_sub(stop.len()));
            let start = from + self.held[from..].find(stop.as_str())?;
            Some((start + stop.len(), start, stop))
        });
        if let Some((end, start, stop)) = found.min() {
            let stop = stop.clone();
            self.held.truncate(if self.keep_stop { end } else { start });
            return (self.flush(), Some(stop));
        }

        let could_begin = |start: &usize| {
            let rest = &self.held[*start..];
            self.stops.iter().any(|stop| stop.len() > rest.len() && stop.starts_with(rest))
        };
        let safe = self.held.char_indices().map(|(start, _)| start).find(could_begin).unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), None)
    }

    /// Gives up what was withheld.
    pub(crate) fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
