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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_gives_the_text_up_to_the_first_completed_stop() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..3000 {
            let mut word = |len: std::ops::Range<usize>| -> String {
                (0..rng.usize(len)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()).collect()
            };
            let stops = [word(1..6), word(2..5)];
            let pieces: Vec<String> = (0..5).map(|_| word(0..4)).collect();

            let text = pieces.concat();
            let prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
            let cut = prefixes
                .filter_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min())
                .next();

            let (mut matcher, mut shown) = (StopMatcher::new(stops.clone().into(), false), String::new());
            let stopped = pieces.iter().any(|piece| {
                let (safe, stop) = matcher.push(piece, true);
                shown += &safe;
                stop.is_some()
            });
            shown += &matcher.flush();
            assert_eq!((shown.as_str(), stopped), (cut.unwrap_or(&text), cut.is_some()), "{stops:?} in {pieces:?}");
        }
    }
}
