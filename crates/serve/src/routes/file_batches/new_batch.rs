//! Creates a stored batch from an input file. The file is streamed twice and never held in memory: once to validate it
//! and compute totals, and once to store its lines as items.

use std::io;
use std::sync::Arc;

use futures_util::TryStreamExt;
use hilt_protocol::ApiError;
use hilt_protocol::openai::batches::{BatchError, CreateBatch, EMBEDDINGS};
use hilt_protocol::openai::files::BATCH;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::estimate::ResultSize;
use crate::batches::{InputFault, InputLine, InputReader, PARSERS};
use crate::http::{self, current_tenant};
use crate::models::Purpose;
use crate::state::AppState;
use crate::store::{BatchSource, BatchTotals, FileBatch, NewBatch, NewItem, StoredFile};
use crate::tenants::Tenant;

/// The same limit as OpenAI's.
const MAX_LINES: usize = 50_000;
/// Validation stops after this many errors.
const MAX_FAULTS: usize = 100;

type Lines = InputReader<Box<dyn io::Read + Send>>;

/// The results of the validation pass over the file.
#[derive(Default)]
struct Survey {
    totals: BatchTotals,
    /// The model named by the first line. Replicas that serve it will run the batch, but each line still goes to the
    /// model that it names.
    model: Option<String>,
    faults: Vec<BatchError>,
}

#[derive(Default, Deserialize)]
struct ModelName {
    model: Option<String>,
}

pub(super) async fn create(state: &Arc<AppState>, request: CreateBatch) -> Result<FileBatch, ApiError> {
    let CreateBatch { input_file_id, endpoint, metadata, output_expires_after, .. } = request;
    let tenant = current_tenant();
    let file = state.store.file(&tenant, &input_file_id).await.map_err(http::blame("input_file_id"))?;
    if file.purpose != BATCH {
        return Err(ApiError::invalid(
            "input_file_id",
            format!("the file's purpose is `{}`, and not `{BATCH}`", file.purpose),
        ));
    }
    let Survey { totals, model, faults } = {
        let lines = open(state, &file, &endpoint);
        let (state, tenant) = (Arc::clone(state), Arc::clone(&tenant));
        on_own_thread(move || survey(lines, &state, &tenant)).await?
    };

    let output_lifetime_s = output_expires_after.map(|expiry| expiry.seconds);
    let source = BatchSource { endpoint, input_file_id, model, metadata, output_lifetime_s, errors: faults };
    let is_valid = source.errors.is_empty();
    let mut writer = state.store.begin_batch(NewBatch {
        tenant: &tenant,
        model: source.model.as_deref().unwrap_or_default(),
        totals: if is_valid { totals } else { BatchTotals::default() },
        source: Some(&source),
    });
    if is_valid {
        let (sender, mut receiver) = mpsc::channel(1);
        let lines = open(state, &file, &source.endpoint);
        let read = on_own_thread(move || send_items(lines, &sender));
        let write = async {
            while let Some(items) = receiver.recv().await {
                for item in items {
                    writer.add(item).await?;
                }
            }
            Ok(())
        };
        tokio::try_join!(read, write)?;
    }
    let batch = writer.finish().await?;
    Ok(FileBatch { batch, source, outputs: None })
}

fn open(state: &AppState, file: &StoredFile, endpoint: &str) -> Lines {
    let content = Box::pin(state.store.file_content(file).map_err(io::Error::other));
    let reader = SyncIoBridge::new(StreamReader::new(content));
    InputReader::new(Box::new(reader), vec![endpoint.into()], state.settings.limits)
}

/// Runs `work` on a dedicated thread. A full-size file takes seconds to parse, which would tie up the text workers.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let permit = PARSERS.acquire().await;
    let work = move || {
        let _permit = permit;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(|cause| ApiError::internal(cause.to_string()))?
}

fn survey(lines: Lines, state: &AppState, tenant: &Tenant) -> Result<Survey, ApiError> {
    let mut survey = Survey::default();
    let mut result_size = None;
    for line in lines {
        let line = match line {
            Ok(line) => line,
            Err(InputFault::Read(cause)) => return Err(read_error(cause)),
            Err(InputFault::Line(fault)) => {
                survey.faults.push(fault);
                if survey.faults.len() == MAX_FAULTS {
                    break;
                }
                continue;
            }
        };
        if survey.totals.items == MAX_LINES {
            let cause = format!("a batch may have at most {MAX_LINES} requests; split the file");
            survey.faults.push(fault("too_many_requests", cause, Some(line.number)));
            break;
        }
        if result_size.is_none() {
            let is_embedding = line.url == EMBEDDINGS;
            let purpose = if is_embedding { Purpose::Embedding } else { Purpose::Generation };
            let ModelName { model } = serde_json::from_str(&line.body).unwrap_or_default();
            match state.models.choose(model.as_deref(), purpose, tenant) {
                Ok(model) => {
                    result_size = Some(ResultSize::of(&model, is_embedding));
                    survey.model = Some(model.name.clone());
                }
                Err(error) => {
                    let param = Some("body.model".into());
                    survey
                        .faults
                        .push(BatchError { param, ..fault("model_not_found", error.message, Some(line.number)) });
                    break;
                }
            }
        }
        let result_bytes = result_size.as_ref().map_or(0, |size| size.bytes(&line.body));
        survey.totals.add(&NewItem { result_bytes, ..to_item(line) });
    }
    if survey.totals.items == 0 && survey.faults.is_empty() {
        survey.faults.push(fault("empty_file", "the file has no requests".into(), None));
    }
    Ok(survey)
}

/// Sends the lines as items, in groups, since a hand-off between threads costs more than a short line does. Stops if
/// the receiver is dropped.
fn send_items(lines: Lines, sender: &mpsc::Sender<Vec<NewItem>>) -> Result<(), ApiError> {
    const GROUP_BYTES: usize = 64 << 10;
    let mut group = Vec::new();
    let mut bytes = 0;
    for line in lines {
        let line = line.map_err(|fault| match fault {
            InputFault::Read(cause) => read_error(cause),
            InputFault::Line(_) => ApiError::internal("the file has changed since it was checked"),
        })?;
        bytes += line.body.len();
        group.push(to_item(line));
        if bytes >= GROUP_BYTES {
            bytes = 0;
            if sender.blocking_send(std::mem::take(&mut group)).is_err() {
                return Ok(());
            }
        }
    }
    let _ = sender.blocking_send(group);
    Ok(())
}

/// Converts a line to an item. `result_bytes` is left at 0, since only the totals use it.
fn to_item(InputLine { custom_id, body, .. }: InputLine) -> NewItem {
    NewItem { custom_id, params: body, result_bytes: 0 }
}

fn fault(code: &str, message: String, line: Option<usize>) -> BatchError {
    BatchError { code: code.into(), message, param: None, line }
}

/// Recovers the store error that `open` wrapped in an I/O error.
fn read_error(cause: io::Error) -> ApiError {
    cause.downcast().unwrap_or_else(|other| ApiError::internal(other.to_string()))
}
