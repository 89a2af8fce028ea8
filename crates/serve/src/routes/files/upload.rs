//! Reads the form that uploads a file, and stores the file as it arrives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use futures_util::{Stream, TryStreamExt, stream};
use hilt_protocol::openai::files::{BATCH, ExpiresAfter};
use hilt_protocol::{ApiError, ErrorKind};
use multer::{Field, Multipart};

use crate::config::LimitSettings;
use crate::http::current_tenant;
use crate::state::AppState;
use crate::store::{FileDetails, FileWriter, StoredFile};

/// The limit on any contiguous part of the form other than the file's content. The parser buffers such a part in
/// memory.
const MAX_OTHER_BYTES: usize = 2 << 20;
const MAX_FILENAME_CHARS: usize = 255;

/// The fields of the form, which may come in any order.
#[derive(Default)]
struct Form<'a> {
    file: Option<(String, FileWriter<'a>)>,
    has_purpose: bool,
    anchor: Option<String>,
    seconds: Option<u32>,
}

pub(super) async fn store_file(state: &AppState, request: Request) -> Result<StoredFile, ApiError> {
    let tenant = current_tenant();
    let limits = state.settings.limits;
    let boundary = boundary(&request)?;
    check_size(request.body().size_hint().lower().saturating_sub(MAX_OTHER_BYTES as u64) as usize, &limits)?;
    let unread_bytes = Arc::new(AtomicUsize::new(0));
    let mut fields = Multipart::new(chunks(request.into_body(), limits, Arc::clone(&unread_bytes)), boundary);

    let mut form = Form::default();
    while let Some(mut field) = fields.next_field().await.map_err(explain)? {
        if field.name() != Some("file") {
            form.read_field(field).await?;
            continue;
        }
        if form.file.is_some() {
            return Err(ApiError::invalid("file", "a request can upload only one"));
        }
        let given_name = field.file_name().unwrap_or("file").chars();
        let filename = given_name.filter(|character| !character.is_control()).take(MAX_FILENAME_CHARS).collect();
        let (_, writer) = form.file.insert((filename, state.store.begin_upload(&tenant)));
        while let Some(bytes) = field.chunk().await.map_err(explain)? {
            unread_bytes.store(0, Ordering::Relaxed);
            check_size(writer.len() + bytes.len(), &limits)?;
            writer.write(&bytes).await?;
        }
    }
    form.publish().await
}

impl Form<'_> {
    /// Reads a field that is not the file. Unknown ones are ignored.
    async fn read_field(&mut self, field: Field<'_>) -> Result<(), ApiError> {
        let name = field.name().unwrap_or_default().to_owned();
        let text = field.text().await.map_err(explain)?;
        match (name.as_str(), text.trim()) {
            ("purpose", BATCH) => self.has_purpose = true,
            ("purpose", _) => {
                return Err(ApiError::invalid("purpose", "must be `batch`, since only batches read files"));
            }
            ("expires_after[anchor]" | "expires_after.anchor", anchor) => self.anchor = Some(anchor.into()),
            ("expires_after[seconds]" | "expires_after.seconds", digits) if !digits.is_empty() => {
                let not_a_number = |_| ApiError::invalid("expires_after.seconds", "must be a whole number");
                self.seconds = Some(digits.parse().map_err(not_a_number)?);
            }
            _ => {}
        }
        Ok(())
    }

    async fn publish(self) -> Result<StoredFile, ApiError> {
        let (filename, writer) = self.file.ok_or_else(|| ApiError::missing("file"))?;
        if !self.has_purpose {
            return Err(ApiError::missing("purpose"));
        }
        if let Some(seconds) = self.seconds {
            ExpiresAfter { anchor: self.anchor, seconds }.validate("expires_after")?;
        }
        writer.publish(FileDetails { filename, purpose: BATCH, lifetime_s: self.seconds }).await
    }
}

fn boundary(request: &Request) -> Result<String, ApiError> {
    let headers = request.headers();
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(ApiError::new(ErrorKind::UnsupportedEncoding, "an upload cannot have a Content-Encoding"));
    }
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    multer::parse_boundary(content_type.unwrap_or_default()).map_err(|_| {
        ApiError::new(ErrorKind::Invalid, "the body must be multipart/form-data, with the fields `file` and `purpose`")
    })
}

fn check_size(bytes: usize, limits: &LimitSettings) -> Result<(), ApiError> {
    if bytes <= limits.max_batch_body_bytes {
        return Ok(());
    }
    let cause = format!("the file is above {} MiB", limits.max_batch_body_bytes >> 20);
    Err(ApiError::new(ErrorKind::TooLarge, cause).past("max_batch_body_mib"))
}

/// The body as a stream for the multipart parser. `unread_bytes` counts the bytes received since the parser last
/// produced file content.
///
/// A large upload may take any total time, so `body_timeout_s` limits each gap between chunks instead.
fn chunks(
    body: Body,
    limits: LimitSettings,
    unread_bytes: Arc<AtomicUsize>,
) -> impl Stream<Item = Result<Bytes, ApiError>> {
    stream::try_unfold((body.into_data_stream(), unread_bytes), move |(mut body, unread_bytes)| async move {
        // The parser drains all ready input before parsing any. Yielding makes it parse after each chunk.
        tokio::task::yield_now().await;
        let Ok(next) = tokio::time::timeout(limits.body_timeout, body.try_next()).await else {
            let cause = format!("the upload was silent for {} seconds", limits.body_timeout.as_secs_f64());
            return Err(ApiError::new(ErrorKind::Timeout, cause).past("body_timeout_s"));
        };
        let broken = |cause| ApiError::new(ErrorKind::Invalid, format!("the body could not be read: {cause}"));
        let Some(bytes) = next.map_err(broken)? else { return Ok(None) };
        if unread_bytes.fetch_add(bytes.len(), Ordering::Relaxed) > MAX_OTHER_BYTES {
            let cause = format!("the form has more than {} MiB outside the field `file`", MAX_OTHER_BYTES >> 20);
            return Err(ApiError::new(ErrorKind::TooLarge, cause));
        }
        Ok(Some((bytes, (body, unread_bytes))))
    })
}

fn explain(error: multer::Error) -> ApiError {
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(|other| ApiError::new(ErrorKind::Invalid, other.to_string()), |own| *own)
        }
        _ => ApiError::new(ErrorKind::Invalid, format!("the body is not a whole multipart form: {error}")),
    }
}
