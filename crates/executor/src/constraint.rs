//! Limits on which tokens may come next, as an executor sees them. It knows nothing of grammars.

use std::fmt;
use std::sync::Arc;

use hilt_kernels::TokenMask;

/// Follows one sequence.
///
/// A call may take milliseconds, so an executor makes it where it holds up no other sequence.
pub trait Guide: Send {
    /// Takes the token generated since the last call, which the first call lacks, and gives the tokens that
    /// may follow. An error, a panic, or a mask that allows no token of the vocabulary ends the request as `Unguidable`.
    fn next_mask(&mut self, token: Option<u32>) -> Result<TokenMask, String>;
}

/// Makes a [`Guide`] for each sequence that is to obey it. Clones are equal.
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

    /// The same for a constraint and its clones.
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
