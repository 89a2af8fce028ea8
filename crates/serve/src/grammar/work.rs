//! A limit on the work of translating one request's schemas and grammars.

use std::cell::Cell;

/// A step is about one visit to a keyword, or this many bytes read or written.
const BYTES_PER_STEP: usize = 8;

/// A budget of work steps. References let a small schema describe an exponentially large one, so its size does not
/// bound the work.
pub(super) struct WorkLimit<'a> {
    steps_left: Cell<usize>,
    is_abandoned: &'a dyn Fn() -> bool,
}

impl<'a> WorkLimit<'a> {
    /// The work also ends as soon as `is_abandoned` says that nobody waits for it.
    pub(super) fn new(steps: usize, is_abandoned: &'a dyn Fn() -> bool) -> Self {
        Self { steps_left: Cell::new(steps), is_abandoned }
    }

    pub(super) fn spend(&self, steps: usize) -> Result<(), String> {
        let left = self.steps_left.get().checked_sub(steps);
        self.steps_left.set(left.unwrap_or(0));
        match left {
            None => Err("it is too large once its references and alternatives are expanded".into()),
            Some(_) if (self.is_abandoned)() => Err("its client has left".into()),
            Some(_) => Ok(()),
        }
    }

    pub(super) fn spend_bytes(&self, bytes: usize) -> Result<(), String> {
        self.spend(1 + bytes / BYTES_PER_STEP)
    }
}
