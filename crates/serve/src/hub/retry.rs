//! Which failures are worth another attempt, and how long to wait for it.

use std::time::Duration;

const MAX_RETRIES: u32 = 5;
/// The delay before the first retry. It doubles with each further retry.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// The hub's rate limit window is five minutes, so a legitimate delay is never longer.
const MAX_DELAY: Duration = Duration::from_secs(300);

pub(super) enum Failure {
    /// A broken connection, a timeout, or a server that is busy. The server may have said how long to wait.
    Transient {
        cause: anyhow::Error,
        delay: Option<Duration>,
    },
    Permanent(anyhow::Error),
}

impl Failure {
    pub(super) fn transient(cause: impl Into<anyhow::Error>) -> Self {
        Self::Transient { cause: cause.into(), delay: None }
    }

    pub(super) fn cause(self) -> anyhow::Error {
        match self {
            Self::Transient { cause, .. } | Self::Permanent(cause) => cause,
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(cause: anyhow::Error) -> Self {
        Self::Permanent(cause)
    }
}

/// Counts the consecutive failures of one operation.
#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Sleeps until the next attempt, or gives the error if there is to be none.
    pub(super) async fn wait(&mut self, file: &str, failure: Failure) -> anyhow::Result<()> {
        let (cause, delay) = match failure {
            Failure::Permanent(cause) => return Err(cause),
            Failure::Transient { cause, delay } => (cause, delay),
        };
        if self.retries == MAX_RETRIES {
            return Err(cause.context(format!("gave up after {} attempts", MAX_RETRIES + 1)));
        }
        let delay = delay.unwrap_or(FIRST_DELAY * 2_u32.pow(self.retries)).min(MAX_DELAY);
        self.retries += 1;
        tracing::warn!("{file}: {cause:#}; trying again in {delay:?}");
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

/// Repeats a request until it succeeds or is not worth repeating.
pub(super) async fn with_retries<T, F>(file: &str, attempt: impl Fn() -> F) -> anyhow::Result<T>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(failure) => backoff.wait(file, failure).await?,
        }
    }
}
