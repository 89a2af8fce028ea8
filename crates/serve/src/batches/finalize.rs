//! Writes the results of OpenAI's batches to their output and error files, once all their items have ended.

use std::convert::Infallible;
use std::time::Duration;

use hilt_protocol::ApiError;
use hilt_protocol::openai::batches::BatchUsage;

use super::results::{Line, stored_line};
use crate::state::AppState;
use crate::store::{Store, UnfinalizedBatch};

/// Any replica finalizes any batch, since that needs no model.
pub(super) async fn run(state: &AppState, poll_interval: Duration) -> Infallible {
    let store = &*state.store;
    let mut last_error = None;
    loop {
        let error = finalize_all(store, poll_interval).await.err();
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("a batch's results are not in files yet: {error}");
        }
        last_error = error;
        let _ = tokio::time::timeout(poll_interval, store.has_ended_batch.notified()).await;
    }
}

async fn finalize_all(store: &Store, poll_interval: Duration) -> Result<(), ApiError> {
    while let Some(batch) = store.claim_unfinalized().await? {
        let finalize = async {
            if !batch.has_outputs {
                write_files(store, &batch).await?;
            }
            store.end_finalizing(&batch).await
        };
        let renew_lease = async {
            loop {
                tokio::time::sleep(poll_interval).await;
                store.renew_finalizing(&batch).await?;
            }
        };
        tokio::select! {
            finalized = finalize => finalized?,
            failure = renew_lease => return failure,
        }
    }
    Ok(())
}

/// Writes the batch's output and error files, with lines in request order.
async fn write_files(store: &Store, batch: &UnfinalizedBatch) -> Result<(), ApiError> {
    let mut output_file = store.begin_output_file(&batch.tenant);
    let mut error_file = store.begin_output_file(&batch.tenant);
    let mut total_usage = BatchUsage::default();
    let mut written = 0;
    while written < batch.items {
        let page = store.results(&batch.id, written).await?;
        if page.is_empty() {
            return Err(ApiError::internal("another server has finalized the batch, or it has been dropped"));
        }
        written += page.len() as i64;
        for (custom_id, result) in page {
            let Line { text, usage } = stored_line(&custom_id, &result)?;
            let file = if usage.is_some() { &mut output_file } else { &mut error_file };
            file.write(text.as_bytes()).await?;
            total_usage += usage.unwrap_or_default();
        }
    }
    store.publish_outputs(batch, [output_file, error_file], total_usage).await
}
