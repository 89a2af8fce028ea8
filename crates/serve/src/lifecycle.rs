//! Graceful shutdown: its phases, and the tracking of the work in flight that a drain waits for.

use tokio::sync::watch;

/// How far a shutdown has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Serving,
    /// `/health` fails so that routers notice, and work is still accepted.
    Leaving,
    /// Only the work in flight goes on.
    Draining,
}

#[derive(Clone, Default)]
pub(crate) struct Lifecycle {
    phase: watch::Sender<Phase>,
    /// Each piece of work in flight holds a receiver.
    work: watch::Sender<()>,
}

/// A drain waits until this is dropped.
pub(crate) struct WorkGuard {
    _held: watch::Receiver<()>,
}

impl Lifecycle {
    pub(crate) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub(crate) fn start_work(&self) -> WorkGuard {
        WorkGuard { _held: self.work.subscribe() }
    }

    pub(crate) async fn idle(&self) {
        self.work.closed().await;
    }
}
