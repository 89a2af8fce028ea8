//! The parts of an OpenAI batch other than its items: its input file and its result files.
//!
//! A batch is finalized after its last item ends: one server copies the results into files, publishes them and deletes
//! the items. Publishing is a single transaction, so a server that dies midway leaves nothing visible to clients, and
//! another server starts over.

use std::collections::HashMap;

use hilt_protocol::ApiError;
use hilt_protocol::openai::batches::{BatchError, BatchUsage};
use hilt_protocol::openai::files::BATCH_OUTPUT;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::batches::{Batch, lock};
use super::file_writer::{FileDetails, FileWriter};
use super::transaction::{Param, Transaction};
use super::{Store, chunk, now, quota};

/// What a batch was created with. This is stored as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchSource {
    pub(crate) endpoint: String,
    pub(crate) input_file_id: String,
    pub(crate) model: Option<String>,
    pub(crate) metadata: Option<Map<String, Value>>,
    pub(crate) output_lifetime_s: Option<u32>,
    /// The validation errors in the input file. A batch with errors has no items.
    pub(crate) errors: Vec<BatchError>,
}

/// The outputs of a finalized batch. This is stored as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchOutputs {
    /// Unix milliseconds.
    pub(crate) finalized_at: i64,
    pub(crate) output_file_id: Option<String>,
    pub(crate) error_file_id: Option<String>,
    pub(crate) usage: BatchUsage,
}

pub(crate) struct FileBatch {
    pub(crate) batch: Batch,
    pub(crate) source: BatchSource,
    pub(crate) outputs: Option<BatchOutputs>,
}

/// A batch that has ended, and that this server has leased in order to finalize it.
pub(crate) struct UnfinalizedBatch {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) items: i64,
    /// Whether its files have been published, so that only the deleting of its items is left.
    pub(crate) has_outputs: bool,
    output_lifetime_s: Option<u32>,
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|cause| ApiError::internal(format!("a stored batch is damaged: {cause}")))
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data")
}

impl BatchSource {
    pub(super) fn size(&self) -> i64 {
        to_json(self).len() as i64
    }

    pub(super) async fn insert(&self, batch_id: &str, transaction: &mut Transaction) -> Result<(), ApiError> {
        let insert = "INSERT INTO file_batches (batch_id, endpoint, source, finalize_at) VALUES ($1, $2, $3, $4)";
        let source = to_json(self);
        let finalize_at = self.errors.is_empty().then_some(0);
        let params = [batch_id.into(), Param::from(&self.endpoint), Param::from(&source), finalize_at.into()];
        transaction.execute(insert, &params).await.map(drop)
    }
}

impl Store {
    /// Adds the OpenAI-specific fields to each batch. A batch that has been deleted meanwhile is omitted.
    pub(crate) async fn with_files(&self, batches: Vec<Batch>) -> Result<Vec<FileBatch>, ApiError> {
        if batches.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<Param<'_>> = batches.iter().map(|batch| Param::from(&batch.id)).collect();
        let listed = chunk::placeholders(1, ids.len());
        let find = format!("SELECT batch_id, source, outputs FROM file_batches WHERE batch_id IN ({listed})");
        let rows: Vec<(String, String, Option<String>)> = self.fetch_all(&find, &ids).await?;
        let rows: HashMap<_, _> = rows.into_iter().map(|(id, source, outputs)| (id, (source, outputs))).collect();

        let mut with_files = Vec::new();
        for batch in batches {
            let Some((source, outputs)) = rows.get(&batch.id) else { continue };
            // The batch's row was read earlier. If the batch had not ended then, its counts are stale, so do not pair
            // them with outputs.
            let outputs = outputs.as_deref().filter(|_| batch.ended_at.is_some()).map(parse).transpose()?;
            with_files.push(FileBatch { batch, source: parse(source)?, outputs });
        }
        Ok(with_files)
    }

    /// Leases a batch that needs finalizing, if there is one.
    pub(crate) async fn claim_unfinalized(&self) -> Result<Option<UnfinalizedBatch>, ApiError> {
        let find = "SELECT id, tenant, succeeded + errored + canceled + expired FROM file_batches
            JOIN owned_batches ON id = batch_id WHERE finalize_at <= $1 AND ended_at IS NOT NULL ORDER BY finalize_at LIMIT 1";
        while let Some((id, tenant, items)) =
            self.fetch_optional::<(String, String, i64)>(find, &[now().into()]).await?
        {
            let mut transaction = self.begin_write().await?;
            let take = "UPDATE file_batches SET finalize_at = $3 WHERE batch_id = $1 AND finalize_at <= $2
                RETURNING source, outputs";
            let params = [Param::from(&id), now().into(), self.lease_end().into()];
            let taken: Option<(String, Option<String>)> = transaction.fetch_optional(take, &params).await?;
            transaction.commit().await?;
            if let Some((source, outputs)) = taken {
                let BatchSource { output_lifetime_s, .. } = parse(&source)?;
                return Ok(Some(UnfinalizedBatch {
                    id,
                    tenant,
                    items,
                    has_outputs: outputs.is_some(),
                    output_lifetime_s,
                }));
            }
        }
        Ok(None)
    }

    pub(crate) async fn renew_finalizing(&self, batch: &UnfinalizedBatch) -> Result<(), ApiError> {
        let renew = "UPDATE file_batches SET finalize_at = $2 WHERE batch_id = $1 AND finalize_at IS NOT NULL";
        self.execute(renew, &[Param::from(&batch.id), self.lease_end().into()]).await.map(drop)
    }

    /// Publishes a batch's output file and error file, unless they are empty. If another server has already published
    /// its own, these files are discarded.
    pub(crate) async fn publish_outputs(
        &self,
        batch: &UnfinalizedBatch,
        mut files: [FileWriter<'_>; 2],
        usage: BatchUsage,
    ) -> Result<(), ApiError> {
        for file in files.iter_mut().filter(|file| file.len() > 0) {
            file.flush().await?;
        }
        let mut transaction = self.begin_write().await?;
        lock(&batch.id, &mut transaction).await?;
        let mut ids = [None, None];
        for ((file, kind), id) in files.iter().zip(["output", "error"]).zip(&mut ids) {
            if file.len() > 0 {
                let filename = format!("{}_{kind}.jsonl", batch.id);
                let details = FileDetails { filename, purpose: BATCH_OUTPUT, lifetime_s: batch.output_lifetime_s };
                *id = Some(file.publish_in(details, &mut transaction).await?.id);
            }
        }
        let [output_file_id, error_file_id] = ids;
        let outputs = to_json(&BatchOutputs { finalized_at: now(), output_file_id, error_file_id, usage });
        let publish = "UPDATE file_batches SET outputs = $2 WHERE batch_id = $1 AND outputs IS NULL";
        if transaction.execute(publish, &[Param::from(&batch.id), Param::from(&outputs)]).await? == 0 {
            return Ok(());
        }
        quota::release(&batch.id, &mut transaction).await?;
        let shrink = "UPDATE batches SET size = (SELECT octet_length(source) FROM file_batches WHERE batch_id = $1) WHERE id = $1";
        transaction.execute(shrink, &[Param::from(&batch.id)]).await?;
        transaction.commit().await?;
        for file in files {
            file.keep();
        }
        Ok(())
    }

    /// Deletes the items of a batch whose files have been published.
    pub(crate) async fn end_finalizing(&self, batch: &UnfinalizedBatch) -> Result<(), ApiError> {
        self.delete_items(&batch.id).await?;
        let end = "UPDATE file_batches SET finalize_at = NULL WHERE batch_id = $1";
        self.execute(end, &[Param::from(&batch.id)]).await.map(drop)
    }
}
