//! The images of a conversation, as the client gave them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use crate::ApiError;

/// An image in a message.
///
/// The message's text has a note at the image's position, saying that an image was left out. A text-only model gets
/// that text unchanged. For a vision model, the image replaces the note.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Image {
    /// The bytes of the message's content that the image replaces.
    pub note: Range<usize>,
    /// The source of the image's file. An error here is reported only for a vision model.
    pub source: Result<ImageSource, ApiError>,
    /// Whether the client asked for it to take as few tokens as it can.
    pub is_low_detail: bool,
    /// Whether a text-only model may get the note instead of the image. If not, the request is rejected.
    pub may_be_left_out: bool,
    /// The image's path in the request, such as `messages[0].content[1]`.
    pub param: String,
}

/// Where an image's file is. Clones share their bytes.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub enum ImageSource {
    /// A `data:` URL, or one to fetch.
    Url(Arc<str>),
    /// The file itself.
    File(Arc<[u8]>),
}

impl Image {
    /// An image for [`Message::push_image`](crate::conversation::Message::push_image). Errors about it blame `param`.
    pub fn new(source: ImageSource, param: impl Into<String>) -> Self {
        Self { note: 0..0, source: Ok(source), is_low_detail: false, may_be_left_out: false, param: param.into() }
    }

    /// Reads chat's `image_url`, which is an object or, from some clients, a bare URL.
    pub(crate) fn from_chat(image_url: &Value, path: &str) -> Self {
        let url = if image_url.is_string() { image_url } else { &image_url["url"] };
        let source = read_url(url, &format!("{path}.image_url.url"));
        let image = Self::optional(source, path).with_detail(&image_url["detail"], "image_url.detail");
        Self { may_be_left_out: false, ..image }
    }

    /// Reads an `input_image` part of Responses.
    pub(crate) fn from_responses(part: &Value, path: &str) -> Self {
        let source = if part["image_url"].is_null() && !part["file_id"].is_null() {
            Err(no_files(&format!("{path}.file_id")))
        } else {
            read_url(&part["image_url"], &format!("{path}.image_url"))
        };
        Self::optional(source, path).with_detail(&part["detail"], "detail")
    }

    /// Reads the `source` of an `image` block of Messages.
    pub(crate) fn from_messages(source: &Value, path: &str) -> Self {
        let source = match source["type"].as_str() {
            // The file's first bytes say what it is, so `media_type` is not needed.
            Some("base64") => read_string(&source["data"], &format!("{path}.source.data"))
                .map(|data| ImageSource::Url(format!("data:;base64,{data}").into())),
            Some("url") => read_url(&source["url"], &format!("{path}.source.url")),
            Some("file") => Err(no_files(&format!("{path}.source.file_id"))),
            _ => Err(ApiError::invalid(&format!("{path}.source.type"), "must be `base64` or `url`")),
        };
        Self::optional(source, path)
    }

    fn optional(source: Result<ImageSource, ApiError>, path: &str) -> Self {
        Self { note: 0..0, source, is_low_detail: false, may_be_left_out: true, param: path.into() }
    }

    fn with_detail(mut self, detail: &Value, field: &str) -> Self {
        match detail.as_str() {
            Some("low") => self.is_low_detail = true,
            Some("auto" | "high" | "original") => {}
            None if detail.is_null() => {}
            _ => {
                let param = format!("{}.{field}", self.param);
                self.source = Err(ApiError::invalid(&param, "must be `auto`, `low`, `high` or `original`"));
            }
        }
        self
    }
}

impl ImageSource {
    /// The bytes that it holds in memory.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Url(url) => url.len(),
            Self::File(file) => file.len(),
        }
    }
}

impl fmt::Debug for ImageSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if matches!(self, Self::Url(_)) { "URL" } else { "file" };
        write!(formatter, "a {kind} of {} bytes", self.bytes())
    }
}

fn read_url(url: &Value, param: &str) -> Result<ImageSource, ApiError> {
    read_string(url, param).map(|url| ImageSource::Url(url.into()))
}

fn read_string<'a>(value: &'a Value, param: &str) -> Result<&'a str, ApiError> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Err(ApiError::missing(param)),
        _ => Err(ApiError::invalid(param, "expected a string")),
    }
}

fn no_files(param: &str) -> ApiError {
    ApiError::invalid(param, "this server stores only the files of batches; send the image itself, in base64")
}
