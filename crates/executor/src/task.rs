//! What a model is for.

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It continues a sequence.
    Generate,
    /// It gives a vector for a text.
    Embed,
    /// It gives a logit for each of its labels. With one label, that says how well a document answers a query.
    Rerank,
}
