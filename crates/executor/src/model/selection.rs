//! Some of the rows or the columns of a tensor.

use std::ops::Range;

/// Some of the indices below `len`, in the order that they are wanted.
///
/// The indices are stored as contiguous ranges, so a huge size in a config allocates nothing before it has been checked
/// against a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Selection {
    len: usize,
    /// No range is empty, and adjacent ranges are merged.
    runs: Vec<Range<usize>>,
}

impl Selection {
    pub(crate) fn new(len: usize, indices: impl IntoIterator<Item = usize>) -> Self {
        Self::of_runs(len, indices.into_iter().map(|index| index..index + 1))
    }

    pub(crate) fn of_range(len: usize, range: Range<usize>) -> Self {
        Self::of_runs(len, std::iter::once(range))
    }

    fn of_runs(len: usize, runs: impl Iterator<Item = Range<usize>>) -> Self {
        let mut merged: Vec<Range<usize>> = Vec::new();
        for run in runs.filter(|run| !run.is_empty()) {
            match merged.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => merged.push(run),
            }
        }
        Self { len, runs: merged }
    }

    pub(crate) fn all(len: usize) -> Self {
        Self::of_range(len, 0..len)
    }

    pub(crate) fn none(len: usize) -> Self {
        Self::of_range(len, 0..0)
    }

    /// The selection from a tensor that has these parts one after another.
    pub(crate) fn concat(parts: &[&Self]) -> Self {
        let mut len = 0;
        let mut runs = Vec::new();
        for part in parts {
            runs.extend(part.runs.iter().map(|run| len + run.start..len + run.end));
            len += part.len;
        }
        Self::of_runs(len, runs.into_iter())
    }

    /// Expands each index into `width` consecutive indices, for example from heads to their rows.
    pub(crate) fn widened(&self, width: usize) -> Self {
        Self::of_runs(self.len * width, self.runs.iter().map(|run| run.start * width..run.end * width))
    }

    /// How many there are to choose from.
    pub(crate) fn whole_len(&self) -> usize {
        self.len
    }

    /// How many are chosen.
    pub(crate) fn count(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.runs.iter().cloned().flatten()
    }

    pub(crate) fn is_all(&self) -> bool {
        *self == Self::all(self.len)
    }

    /// The selected elements of `values`.
    pub(crate) fn of(&self, values: &[f32]) -> Vec<f32> {
        assert_eq!(values.len(), self.len);
        self.iter().map(|index| values[index]).collect()
    }
}
