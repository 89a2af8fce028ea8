//! N-gram speculation (prompt lookup): finds an earlier occurrence of a sequence's last tokens, and proposes what
//! followed it.

use hilt_kernels::DeviceError;

use super::{Draft, DraftInput, HeadRunner, Load, Proposer};
use crate::engine::speculation_config::NGram;

/// A match is followed no further back than this.
const MAX_MATCH: usize = 64;

impl Proposer for NGram {
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        _: &mut dyn HeadRunner,
    ) -> Result<Vec<Draft>, DeviceError> {
        Ok(sequences
            .iter()
            .map(|sequence| self.draft(sequence.tokens, sequence.max_len, load.row_cost).into())
            .collect())
    }

    /// A long draft is possible only if the token in flight extends the current match.
    fn expected_gain(&self, input: &DraftInput<'_>, _: usize, load: Load) -> f64 {
        let Some((_, matched)) = self.longest_match(input.tokens) else { return 0.0 };
        // The longer a match has lasted, the likelier it is to last for one more token.
        let chance = matched as f64 / (matched + 2) as f64;
        let len = self.draft_len(matched + 1, input.max_len, load.row_cost);
        (1..=len as i32).map(|guesses| chance.powi(1 + guesses)).sum()
    }
}

impl NGram {
    /// Up to `room` tokens that may follow `tokens`.
    fn draft(self, tokens: &[u32], room: usize, row_cost: usize) -> Vec<u32> {
        if room == 0 {
            return Vec::new();
        }
        let Some((mut next, matched)) = self.longest_match(tokens) else { return Vec::new() };
        let mut draft = Vec::new();
        for _ in 0..self.draft_len(matched, room, row_cost) {
            // A match that overlaps the end of the sequence is a cycle, so the draft repeats it.
            draft.push(if next < tokens.len() { tokens[next] } else { draft[next - tokens.len()] });
            next += 1;
        }
        draft
    }

    /// A wrong guess wastes a row, so a draft is no longer than the match behind it. Rows cost more in a fuller step,
    /// so the match counts for less as `row_cost` rises from 1.
    fn draft_len(self, matched: usize, room: usize, row_cost: usize) -> usize {
        let trusted = if matched < self.max_matching_ngram_size.min(MAX_MATCH) { 1 } else { matched };
        (trusted / row_cost).min(self.max_draft_len).min(room)
    }

    /// Where the longest earlier occurrence of the last tokens ends, and its length.
    fn longest_match(self, tokens: &[u32]) -> Option<(usize, usize)> {
        let (last, earlier) = tokens.split_last()?;
        let ends = (1..).zip(earlier).filter(|(_, token)| *token == last).map(|(end, _)| end);
        let length = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        let tie_break = |end: usize| if self.is_use_oldest { tokens.len() - end } else { end };
        ends.map(|end| (end, length(end))).max_by_key(|&(end, length)| (length, tie_break(end)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NGRAM: NGram = NGram { max_draft_len: 4, max_matching_ngram_size: 3, is_use_oldest: true };

    #[test]
    fn a_draft_follows_the_longest_match_as_far_as_it_is_trusted() {
        assert_eq!(NGRAM.draft(&[1, 2, 3], 9, 1), [0_u32; 0]);
        assert_eq!(NGRAM.draft(&[1, 2, 3, 4, 1, 2], 9, 1), [3]);
        assert_eq!(NGRAM.draft(&[3, 9, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3], 9, 1), [4, 5, 6]);
        assert_eq!(NGRAM.draft(&[1, 2, 1, 2, 1, 2, 1], 9, 1), [2, 1, 2, 1]);
        assert_eq!(NGRAM.draft(&[1, 2, 1, 2, 1, 2, 1], 3, 1), [2, 1, 2]);
        assert_eq!(NGRAM.draft(&[1, 2, 1, 2, 1, 2, 1], 9, 2), [2, 1]);
    }

    #[test]
    fn age_breaks_ties() {
        assert_eq!(NGRAM.draft(&[1, 2, 1, 3, 1], 9, 1), [2]);
        assert_eq!(NGram { is_use_oldest: false, ..NGRAM }.draft(&[1, 2, 1, 3, 1], 9, 1), [3]);
    }
}
