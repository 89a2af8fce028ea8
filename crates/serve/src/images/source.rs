//! Reads an image's URL. It never names a local file: anything but `data:`, `http:` and `https:` is refused.

use std::sync::Arc;

use data_url::DataUrl;
use hilt_protocol::ApiError;
use reqwest::Url;

/// Longer than any web server accepts.
const MAX_URL_BYTES: usize = 64 << 10;

/// Where an image's file is.
pub(crate) enum Location {
    /// The file was embedded in a `data:` URL.
    Inline(Arc<[u8]>),
    Remote(Url),
}

/// Decodes a `data:` URL, which takes a moment if it is long. Errors blame `param`.
pub(crate) fn locate(url: &str, max_bytes: usize, param: &str) -> Result<Location, ApiError> {
    let Ok(data) = DataUrl::process(url) else {
        let parsed = (url.len() <= MAX_URL_BYTES).then(|| Url::parse(url).ok()).flatten();
        let remote = parsed.filter(|url| matches!(url.scheme(), "http" | "https"));
        let cause =
            "an image's URL must start with `data:image/png;base64,` or the like, or with `http://` or `https://`";
        return remote.map(Location::Remote).ok_or_else(|| ApiError::invalid(param, cause));
    };
    let (file, _) = data
        .decode_to_vec()
        .map_err(|cause| ApiError::invalid(param, format!("the image is not valid base64 ({cause})")))?;
    check_bytes(file.len(), max_bytes, param)?;
    Ok(Location::Inline(file.into()))
}

pub(super) fn check_bytes(bytes: usize, max_bytes: usize, param: &str) -> Result<(), ApiError> {
    if bytes > max_bytes {
        let cause = format!("the image's file is above {} MiB", max_bytes >> 20);
        return Err(ApiError::invalid(param, cause).past("max_image_mib"));
    }
    Ok(())
}
