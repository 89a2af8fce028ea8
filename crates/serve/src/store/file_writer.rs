//! Writes a new file, a chunk at a time. Nobody can see it until it is published.

use std::time::Duration;

use hilt_protocol::{ApiError, ErrorKind};

use super::files::{StoredFile, new_file_id};
use super::transaction::{Param, Transaction, failure};
use super::{Store, Unfinished, chunk, limit_name, millis, now, quota};
use crate::tenants::Tenant;

/// The size charged for a file in addition to its content, which limits the number of empty ones.
const OVERHEAD_BYTES: i64 = 1024;
/// A file that receives no chunk for this long is assumed abandoned by its server, and a sweep removes it.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);

/// Dropping it removes the file, unless that has been published.
pub(crate) struct FileWriter<'a> {
    store: &'a Store,
    id: String,
    created_at: i64,
    tenant_name: &'a str,
    /// Set if the file must fit this tenant's quota.
    limited_by: Option<&'a Tenant>,
    buffer: Vec<u8>,
    chunks: i64,
    stored_bytes: i64,
    /// The cleanup guard, which holds the file's id from the first write on.
    unfinished: Unfinished<'a>,
}

pub(crate) struct FileDetails {
    pub(crate) filename: String,
    pub(crate) purpose: &'static str,
    /// `None` keeps the file for the store's maximum age.
    pub(crate) lifetime_s: Option<u32>,
}

impl Store {
    pub(crate) fn begin_upload<'a>(&'a self, tenant: &'a Tenant) -> FileWriter<'a> {
        FileWriter { limited_by: Some(tenant), ..self.begin_output_file(tenant.name()) }
    }

    /// Begins a file for a batch's results. Their space was reserved when the batch was created, so the quota never
    /// rejects them.
    pub(crate) fn begin_output_file<'a>(&'a self, tenant_name: &'a str) -> FileWriter<'a> {
        let created_at = now();
        FileWriter {
            store: self,
            id: new_file_id(created_at),
            created_at,
            tenant_name,
            limited_by: None,
            buffer: Vec::new(),
            chunks: 0,
            stored_bytes: 0,
            unfinished: Unfinished { store: self, id: None },
        }
    }
}

impl FileWriter<'_> {
    pub(crate) fn len(&self) -> usize {
        self.stored_bytes as usize + self.buffer.len()
    }

    pub(crate) async fn write(&mut self, mut bytes: &[u8]) -> Result<(), ApiError> {
        while !bytes.is_empty() {
            let room = chunk::MAX_BYTES as usize - self.buffer.len();
            let (fitting, rest) = bytes.split_at(room.min(bytes.len()));
            self.buffer.extend_from_slice(fitting);
            bytes = rest;
            if fitting.len() == room {
                self.flush().await?;
            }
        }
        Ok(())
    }

    /// Makes the file visible.
    pub(crate) async fn publish(mut self, details: FileDetails) -> Result<StoredFile, ApiError> {
        self.flush().await?;
        let mut transaction = self.store.begin_write().await?;
        let file = self.publish_in(details, &mut transaction).await?;
        transaction.commit().await?;
        self.keep();
        Ok(file)
    }

    /// Stores what is in the buffer as the next chunk.
    pub(super) async fn flush(&mut self) -> Result<(), ApiError> {
        self.unfinished.id = Some(self.id.clone());
        self.store.database().await?.bulk_write(self.store_chunk()).await?;
        self.store.count_written(self.buffer.len() as i64);
        self.chunks += 1;
        self.stored_bytes += self.buffer.len() as i64;
        self.buffer.clear();
        Ok(())
    }

    async fn store_chunk(&self) -> Result<(), ApiError> {
        let id = Param::from(&self.id);
        let stalls_at = now() + millis(STALL_TIMEOUT);
        let mut transaction = self.store.begin_write().await?;
        let mut growth = self.buffer.len() as i64;
        if self.chunks == 0 {
            let insert =
                "INSERT INTO files (id, tenant, filename, purpose, bytes, size, created_at, is_hidden, expires_at)
                VALUES ($1, $2, '', '', 0, 0, $3, 1, $4)";
            transaction
                .execute(insert, &[id, self.tenant_name.into(), self.created_at.into(), stalls_at.into()])
                .await?;
            growth += OVERHEAD_BYTES;
        }
        let grow = "UPDATE files SET size = size + $2, expires_at = $3 WHERE id = $1 AND expires_at > 0";
        if transaction.execute(grow, &[id, growth.into(), stalls_at.into()]).await? == 0 {
            return Err(given_up());
        }
        let insert = "INSERT INTO file_chunks (file_id, ordinal, data) VALUES ($1, $2, $3)";
        transaction.execute(insert, &[id, self.chunks.into(), Param::Bytes(&self.buffer)]).await?;
        let reserved = quota::add(self.tenant_name, growth, &mut transaction).await?;
        self.check_room(reserved)?;
        transaction.commit().await
    }

    /// Checks the tenant's quota. `reserved` is the tenant's total reservation including this chunk.
    fn check_room(&self, reserved: i64) -> Result<(), ApiError> {
        let Some(tenant) = self.limited_by else { return Ok(()) };
        let max_bytes = self.store.max_reserved_bytes(tenant);
        let limit = limit_name(tenant);
        if self.len() as i64 + OVERHEAD_BYTES > max_bytes {
            let cause = format!("the file is above the {max_bytes} bytes that {limit} leaves for files and batches");
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        if reserved > max_bytes {
            let cause =
                format!("{limit} has no room for this file, beside the other files and the batches; delete some");
            return Err(ApiError::new(ErrorKind::Overloaded, cause));
        }
        Ok(())
    }

    /// Publishes the file within a transaction. The file must have been flushed. After the commit, call
    /// [`keep`](Self::keep).
    pub(super) async fn publish_in(
        &self,
        details: FileDetails,
        transaction: &mut Transaction,
    ) -> Result<StoredFile, ApiError> {
        let FileDetails { filename, purpose, lifetime_s } = details;
        let lifetime = lifetime_s.map_or(self.store.settings.max_age, |seconds| Duration::from_secs(seconds.into()));
        let expires_at = self.created_at + millis(lifetime);
        let publish = "UPDATE files SET filename = $2, purpose = $3, bytes = $4, expires_at = $5, is_hidden = 0
            WHERE id = $1 AND expires_at > 0";
        let params = [
            Param::from(&self.id),
            Param::from(&filename),
            purpose.into(),
            self.stored_bytes.into(),
            expires_at.into(),
        ];
        if transaction.execute(publish, &params).await? == 0 {
            return Err(given_up());
        }
        Ok(StoredFile {
            id: self.id.clone(),
            filename,
            purpose: purpose.into(),
            bytes: self.stored_bytes,
            created_at: self.created_at,
            expires_at,
        })
    }

    pub(super) fn keep(mut self) {
        self.unfinished.id = None;
    }
}

fn given_up() -> ApiError {
    failure("writing the file stalled, and it was given up")
}
