//! Stored files. Each is kept in chunks, so that none is ever in memory whole.

use std::sync::Arc;

use axum::body::Bytes;
use futures_util::{Stream, stream};
use hilt_protocol::{ApiError, ErrorKind};

use super::transaction::Param;
use super::{Store, key, now, quota};
use crate::tenants::Tenant;

/// Selects the [`FileRow`]s that the tenant `$1` can see at the time `$2`.
const SELECT_FILES: &str = "SELECT id, filename, purpose, bytes, created_at, expires_at FROM files
    WHERE tenant = $1 AND is_hidden = 0 AND expires_at > $2";

type FileRow = (String, String, String, i64, i64, i64);

/// Times are Unix milliseconds.
pub(crate) struct StoredFile {
    pub(crate) id: String,
    pub(crate) filename: String,
    pub(crate) purpose: String,
    pub(crate) bytes: i64,
    pub(crate) created_at: i64,
    pub(crate) expires_at: i64,
}

impl From<FileRow> for StoredFile {
    fn from((id, filename, purpose, bytes, created_at, expires_at): FileRow) -> Self {
        Self { id, filename, purpose, bytes, created_at, expires_at }
    }
}

/// Which files a page of the list has.
pub(crate) struct FileFilter<'a> {
    pub(crate) purpose: Option<&'a str>,
    /// The id of the file before the page. A client may have deleted it since.
    pub(crate) after: Option<&'a str>,
    pub(crate) is_ascending: bool,
    pub(crate) limit: usize,
}

/// A file's id starts with its creation time, so that it still works as a list cursor after the file is deleted.
pub(super) fn new_file_id(created_at: i64) -> String {
    super::new_id(&format!("file-{created_at:011x}")).replace('_', "")
}

fn time_in_id(id: &str) -> Option<i64> {
    i64::from_str_radix(key(id).strip_prefix("file-")?.get(..11)?, 16).ok()
}

impl Store {
    pub(crate) async fn file(&self, tenant: &Tenant, id: &str) -> Result<StoredFile, ApiError> {
        let find = format!("{SELECT_FILES} AND id = $3");
        let row: Option<FileRow> =
            self.fetch_optional(&find, &[tenant.name().into(), now().into(), key(id).into()]).await?;
        row.map(StoredFile::from).ok_or_else(|| ApiError::new(ErrorKind::NotFound, format!("no file `{id}` is stored")))
    }

    /// A page of files, and whether there are more.
    pub(crate) async fn files(
        &self,
        tenant: &Tenant,
        filter: FileFilter<'_>,
    ) -> Result<(Vec<StoredFile>, bool), ApiError> {
        let (comparison, order, start) = if filter.is_ascending { (">", "ASC", -1) } else { ("<", "DESC", i64::MAX) };
        let time = filter.after.map_or(Some(start), time_in_id);
        let time = time.ok_or_else(|| ApiError::invalid("after", "it is not the id of a file"))?;
        let limit = filter.limit as i64 + 1;
        let mut params =
            vec![tenant.name().into(), now().into(), time.into(), filter.after.unwrap_or("").into(), limit.into()];
        params.extend(filter.purpose.map(|purpose| Param::from(key(purpose))));
        let of_purpose = if filter.purpose.is_some() { "AND purpose = $6" } else { "" };
        let list = format!(
            "{SELECT_FILES} AND (created_at, id) {comparison} ($3, $4) {of_purpose}
            ORDER BY created_at {order}, id {order} LIMIT $5"
        );
        let rows: Vec<FileRow> = self.fetch_all(&list, &params).await?;
        let has_more = rows.len() > filter.limit;
        Ok((rows.into_iter().take(filter.limit).map(StoredFile::from).collect(), has_more))
    }

    /// Streams a file's bytes. The stream ends with an error if the file is deleted meanwhile, so that partial content
    /// cannot be mistaken for the whole.
    pub(crate) fn file_content(
        self: &Arc<Self>,
        file: &StoredFile,
    ) -> impl Stream<Item = Result<Bytes, ApiError>> + Send + use<> {
        let start = (Arc::clone(self), file.id.clone(), 0, file.bytes);
        stream::try_unfold(start, |(store, id, ordinal, bytes_left): (_, _, i64, i64)| async move {
            if bytes_left <= 0 {
                return Ok(None);
            }
            let find = "SELECT data FROM file_chunks WHERE file_id = $1 AND ordinal = $2";
            let row: Option<(Vec<u8>,)> = store.fetch_optional(find, &[Param::from(&id), ordinal.into()]).await?;
            let gone =
                || ApiError::new(ErrorKind::NotFound, format!("the file `{id}` was deleted while it was being read"));
            let (data,) = row.ok_or_else(gone)?;
            let bytes_left = bytes_left - data.len() as i64;
            Ok(Some((data.into(), (store, id, ordinal + 1, bytes_left))))
        })
    }

    pub(crate) async fn delete_file(&self, file: &StoredFile) -> Result<(), ApiError> {
        self.remove_file_if(&file.id, "is_hidden = 0").await
    }

    /// Removes a file if its row meets the SQL `condition`.
    ///
    /// The file is hidden and its room given back at once. It is then deleted a chunk at a time. If that is cut short, a sweep finishes it.
    pub(super) async fn remove_file_if(&self, id: &str, condition: &str) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        let hide = format!(
            "UPDATE files SET is_hidden = 1, expires_at = 0 WHERE id = $1 AND {condition} RETURNING tenant, size"
        );
        let Some((tenant, size)) = transaction.fetch_optional::<(String, i64)>(&hide, &[id.into()]).await? else {
            return Ok(());
        };
        transaction.execute("UPDATE files SET size = 0 WHERE id = $1", &[id.into()]).await?;
        quota::add(&tenant, -size, &mut transaction).await?;
        transaction.commit().await?;

        let database = self.database().await?;
        let delete_chunk = "DELETE FROM file_chunks
            WHERE file_id = $1 AND ordinal = (SELECT MIN(ordinal) FROM file_chunks WHERE file_id = $1)";
        while database.bulk_write(self.execute(delete_chunk, &[id.into()])).await? > 0 {}
        self.execute("DELETE FROM files WHERE id = $1", &[id.into()]).await.map(drop)
    }
}
