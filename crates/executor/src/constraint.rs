//! The executor's interface to constrained decoding: masks of the tokens that may come next. It knows nothing of
//! grammars.

use std::fmt;
use std::sync::Arc;

use hilt_kernels::TokenMask;

/// Tracks one sequence's progress through a constraint, and computes its token masks.
///
/// A call may take milliseconds, so an executor must make it where it delays no other sequence.
pub trait Guide: Send {
    /// Consumes the token generated since the last call (`None` on the first call), and returns the tokens that may
    /// follow. An error, a panic, or a mask that allows no token of the vocabulary ends the request as `Unguidable`.
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String>;
}

/// Creates a [`Guide`] for each constrained sequence. Clones compare equal.
#[derive(Clone)]
pub struct Constraint(Arc<dyn Fn() -> Box<dyn Guide> + Send + Sync>);

impl Constraint {
    /// `start` may be as slow as [`Guide::next_mask`].
    pub fn new<G: Guide + 'static>(start: impl Fn() -> G + Send + Sync + 'static) -> Self {
        Self(Arc::new(move || Box::new(start())))
    }

    /// A guide at the start of a reply.
    pub fn start(&self) -> Box<dyn Guide> {
        self.0()
    }

    /// Identifies the constraint. Its clones have the same address.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Constraint")
    }
}

impl PartialEq for Constraint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
