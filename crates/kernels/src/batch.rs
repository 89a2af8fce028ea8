//! The input of a step (a batch of tokens and picks), and the results that come back.

use std::ops::Range;
use std::sync::Arc;

use crate::KvLayer;

/// One flat, ragged batch: the new tokens of each sequence, one sequence after another.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// One input per row.
    pub tokens: Vec<Input>,
    /// The sequences, in row order. Their lengths add up to the number of rows.
    pub sequences: Vec<Sequence>,
    /// The rows whose logits are wanted.
    pub picks: Vec<Pick>,
}

impl Batch {
    /// Panics unless the sequences cover the rows exactly, and each pick is about one of those rows.
    pub(crate) fn assert_consistent(&self) {
        let rows = self.sequences.iter().try_fold(0_usize, |rows, sequence| rows.checked_add(sequence.len));
        assert_eq!(rows, Some(self.tokens.len()), "the sequences' lengths must add up to the number of rows");
        for sequence in &self.sequences {
            let end = sequence.start.saturating_add(sequence.len);
            assert!(u32::try_from(end).is_ok(), "a sequence's positions must fit in 32 bits");
        }
        for pick in &self.picks {
            assert!(pick.row < self.tokens.len(), "a pick is about row {}, which the batch lacks", pick.row);
        }
    }

    /// The slot in the pool, counted in tokens, where each row's keys and values go in this layer.
    ///
    /// Rows are stored in parallel, so this panics if two have the same slot. It also panics if a block table is too
    /// short or leads outside the pool.
    pub(crate) fn kv_slots(&self, layer: &KvLayer) -> Vec<usize> {
        let layout = layer.layout;
        for sequence in &self.sequences {
            let needed = (sequence.start + sequence.len).div_ceil(layout.tokens_per_block);
            let table = layer.block_table(&sequence.blocks);
            let table = table.get(..needed).expect("a block table must cover its sequence's positions");
            if let Some(last) = table.iter().copied().max() {
                assert!((last as usize) < layout.blocks, "block {last} is outside a pool of {}", layout.blocks);
            }
        }
        let slots: Vec<usize> = self
            .rows()
            .map(|(sequence, position)| layout.slot(layer.block_table(&sequence.blocks), position))
            .collect();
        let mut sorted = slots.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            panic!("two rows of the batch write to KV slot {}", pair[0]);
        }
        slots
    }

    /// Each row's sequence and position in it.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&Sequence, usize)> {
        self.sequences.iter().flat_map(|seq| (seq.start..seq.start + seq.len).map(move |position| (seq, position)))
    }

    /// The rows of each sequence.
    pub(crate) fn row_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.sequences.iter().scan(0, |end, sequence| {
            *end += sequence.len;
            Some(*end - sequence.len..*end)
        })
    }

    /// Expands one value per sequence into one value per row.
    pub(crate) fn spread_over_rows<T: Copy>(&self, values: &[T]) -> Vec<T> {
        assert_eq!(values.len(), self.sequences.len(), "each sequence needs one value");
        self.sequences
            .iter()
            .zip(values)
            .flat_map(|(sequence, &value)| std::iter::repeat_n(value, sequence.len))
            .collect()
    }

    /// Panics unless each of these runs of rows is within one sequence, and after the run before it.
    pub(crate) fn assert_images(&self, images: &[Range<usize>]) {
        assert!(images.is_sorted_by(|earlier, later| earlier.end <= later.start), "images must be in order");
        for image in images {
            let is_within = |rows: Range<usize>| rows.start <= image.start && image.end <= rows.end;
            assert!(!image.is_empty() && self.row_ranges().any(is_within), "an image's rows must be of one sequence");
        }
    }

    /// For each row, how many tokens of the same image follow it. `images` are ranges of rows, and a row outside them
    /// gets 0.
    pub(crate) fn later_image_tokens(&self, images: &[Range<usize>]) -> Vec<usize> {
        self.assert_images(images);
        let mut later = vec![0; self.tokens.len()];
        for image in images {
            for row in image.clone() {
                later[row] = image.end - 1 - row;
            }
        }
        later
    }

    /// Drops each sequence's rows before its first pick, and gives the old numbers of the rows that stay.
    pub(crate) fn keep_picked_rows(&mut self) -> Vec<usize> {
        let mut is_picked = vec![false; self.tokens.len()];
        for pick in &self.picks {
            is_picked[pick.row] = true;
        }
        let mut kept = Vec::new();
        let mut end = 0;
        self.sequences.retain_mut(|sequence| {
            let dropped = is_picked[end..][..sequence.len].iter().take_while(|&&is_picked| !is_picked).count();
            end += sequence.len;
            (sequence.start, sequence.len) = (sequence.start + dropped, sequence.len - dropped);
            kept.extend(end - sequence.len..end);
            sequence.len > 0
        });
        for pick in &mut self.picks {
            pick.row = kept.partition_point(|&row| row < pick.row);
        }
        self.tokens = kept.iter().map(|&row| self.tokens[row]).collect();
        kept
    }
}

/// A row's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// A token that the host knows.
    Token(u32),
    /// The token produced by this pick of the previous step. It lets a step be prepared before the previous one ends.
    Picked(usize),
}

impl Input {
    /// A failed pick reads as token 0: its sequence is ended as soon as the host sees the failure.
    pub(crate) fn resolve(self, last: &[Option<u32>]) -> usize {
        match self {
            Self::Token(token) => token as usize,
            Self::Picked(index) => last[index].unwrap_or(0) as usize,
        }
    }
}

/// A run of consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// The position of the run's first token. Earlier positions are in the cache, or are written by this step.
    pub start: usize,
    /// The number of tokens in the run.
    pub len: usize,
    /// The block table, covering positions `0..start + len`. For a pool of [`KvGroups`](crate::KvGroups), this holds
    /// the table of each group in turn.
    pub blocks: Vec<u32>,
}

/// A request for one row's next token, sampled or scored from that row's logits.
#[derive(Clone, Debug)]
pub struct Pick {
    /// The row of the batch.
    pub row: usize,
    /// How the token is chosen.
    pub select: Select,
    /// Whether to report the token's log-probability, and if so with how many of the likeliest tokens.
    /// A device need list no more than 20.
    pub logprobs: Option<usize>,
}

impl Pick {
    /// Whether the pick's tokens are in the vocabulary and its parameters in range. A device returns no token for an
    /// invalid pick.
    pub(crate) fn is_valid(&self, vocab: usize) -> bool {
        match &self.select {
            Select::Given(token) => (*token as usize) < vocab,
            Select::Draw(draw) => {
                draw.temperature >= 0.0
                    && (0.0..=1.0).contains(&draw.top_p)
                    && (0.0..=1.0).contains(&draw.min_p)
                    && (0.0..=1.0).contains(&draw.noise)
                    && draw.adjustments.iter().all(|adjustment| adjustment.is_valid(vocab))
            }
        }
    }
}

/// How a pick chooses its token.
#[derive(Clone, Debug)]
pub enum Select {
    /// The token is known, as in a prompt, and only its score is wanted.
    Given(u32),
    /// The token is sampled.
    Draw(Draw),
}

/// The parameters for sampling one token: adjust and mask the logits, divide by the temperature, apply `top_k`, `top_p`
/// and `min_p` in that order, then invert the cumulative distribution, in token order, at `noise`. Ties go to the lower
/// id.
#[derive(Clone, Debug)]
pub struct Draw {
    /// If set, only these tokens can be drawn.
    pub mask: Option<TokenMask>,
    /// Changes to single logits; at most one per token.
    pub adjustments: Vec<Adjustment>,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that reach this share of the probability.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest one.
    pub min_p: f32,
    /// Uniform in `[0, 1)`.
    pub noise: f64,
}

impl Draw {
    /// Takes the likeliest token.
    pub const GREEDY: Self =
        Self { mask: None, adjustments: Vec::new(), temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, noise: 0.0 };
}

/// A set of tokens. Token `t` is bit `t % 32` of word `t / 32`, and tokens past the last word are not in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenMask(pub Arc<[u32]>);

impl TokenMask {
    /// Whether the token is in the set.
    pub fn allows(&self, token: u32) -> bool {
        self.0.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// The tokens, in order.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let words = (0..).zip(self.0.iter()).filter(|(_, word)| **word != 0);
        words.flat_map(|(index, _)| 32 * index..32 * (index + 1)).filter(|&token| self.allows(token))
    }
}

impl FromIterator<u32> for TokenMask {
    fn from_iter<I: IntoIterator<Item = u32>>(tokens: I) -> Self {
        let mut words = Vec::new();
        for token in tokens {
            words.resize(words.len().max(token as usize / 32 + 1), 0);
            words[token as usize / 32] |= 1 << (token % 32);
        }
        Self(words.into())
    }
}

/// A change to one token's logit. Penalties, biases and bans all come down to this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    /// The token.
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub repetition_penalty: f32,
    /// Added afterwards. Negative infinity bans the token.
    pub bias: f32,
}

impl Adjustment {
    /// Whether it leaves a finite logit finite, or bans it.
    fn is_valid(&self, vocab: usize) -> bool {
        let Self { token, repetition_penalty, bias } = *self;
        (token as usize) < vocab && repetition_penalty > 0.0 && repetition_penalty.is_finite() && bias < f32::INFINITY
    }

    pub(crate) fn apply(&self, logits: &mut [f32]) {
        let logit = &mut logits[self.token as usize];
        let penalized = if *logit > 0.0 { *logit / self.repetition_penalty } else { *logit * self.repetition_penalty };
        // An extreme penalty must not reach infinity: only a ban may.
        *logit = penalized.clamp(-1e30, 1e30) + self.bias;
    }
}

/// A pick's result. Log-probabilities are the model's own, before any adjustment or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Picked {
    /// The token.
    pub token: u32,
    /// Its log-probability, if asked for.
    pub logprob: Option<f32>,
    /// The likeliest tokens and their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
}

impl Picked {
    /// Maps each pick's result from a logit index to a token id, using the table `tokens`.
    pub(crate) fn with_tokens(mut picks: Vec<Option<Self>>, tokens: &[f32]) -> Vec<Option<Self>> {
        for pick in picks.iter_mut().flatten() {
            pick.token = tokens[pick.token as usize] as u32;
        }
        picks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_before_a_sequences_first_pick_are_dropped() {
        let mut batch = Batch {
            tokens: (0..12).map(Input::Token).collect(),
            sequences: [(0, 3), (10, 4), (20, 5)].map(|(start, len)| Sequence { start, len, blocks: vec![0] }).into(),
            picks: [10, 6, 8].map(|row| Pick { row, select: Select::Given(0), logprobs: None }).into(),
        };
        assert_eq!(batch.keep_picked_rows(), [6, 8, 9, 10, 11]);
        assert_eq!(batch.rows().map(|(_, position)| position).collect::<Vec<_>>(), [13, 21, 22, 23, 24]);
        assert_eq!(
            batch.picks.iter().map(|pick| batch.tokens[pick.row]).collect::<Vec<_>>(),
            [10, 6, 8].map(Input::Token)
        );
    }
}
