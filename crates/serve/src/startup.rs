//! Start-up progress, for the console to show.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hilt_executor::LoadProgress;
use serde::Serialize;

tokio::task_local! {
    static CURRENT: Startup;
}

/// A shared handle to start-up progress. Download and load code reports to the instance whose [`scope`](Self::scope) it
/// runs in, if any.
#[derive(Clone, Default)]
pub(crate) struct Startup(Arc<Mutex<Option<Activity>>>);

enum Activity {
    Downloading { file: String, done_bytes: u64, total_bytes: Option<u64> },
    Loading { model: String, weights: LoadProgress },
}

#[derive(Serialize)]
pub(crate) struct StartupProgress {
    stage: &'static str,
    /// The file that is being downloaded, or the model that is being loaded.
    name: String,
    done_bytes: u64,
    total_bytes: Option<u64>,
}

impl Startup {
    pub(crate) async fn scope<T>(&self, work: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), work).await
    }

    pub(crate) fn report_download(file: &str, done_bytes: u64, total_bytes: Option<u64>) {
        Self::report(Activity::Downloading { file: file.into(), done_bytes, total_bytes });
    }

    /// Reports that a model is loading, and returns the progress counter for its engine to update.
    pub(crate) fn report_load(model: &str) -> LoadProgress {
        let weights = LoadProgress::default();
        Self::report(Activity::Loading { model: model.into(), weights: weights.clone() });
        weights
    }

    fn report(activity: Activity) {
        // Outside a scope, as when a model is loaded on demand, nobody is watching.
        let _ = CURRENT.try_with(|startup| *startup.lock() = Some(activity));
    }

    /// `None` until the first download or load has begun.
    pub(crate) fn progress(&self) -> Option<StartupProgress> {
        let (stage, name, done_bytes, total_bytes) = match self.lock().as_ref()? {
            Activity::Downloading { file, done_bytes, total_bytes } => {
                ("downloading", file.clone(), *done_bytes, *total_bytes)
            }
            Activity::Loading { model, weights } => {
                ("loading", model.clone(), weights.done_bytes(), weights.total_bytes())
            }
        };
        Some(StartupProgress { stage, name, done_bytes, total_bytes })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Activity>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
