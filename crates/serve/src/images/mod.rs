//! From an image's URL to the pixels that a vision encoder takes.
//!
//! | Part | Job |
//! |---|---|
//! | `source`, `fetch` | From a URL to the bytes of a file |
//! | `decode` | From those to an upright picture in RGB |
//! | `processors` | One for each family: the `layout` of a picture of some size, which is its tiles and their tokens |
//! | `resize` | Cuts and scales a picture as its layout says |
//! | `cache` | Keeps the result, since agents send every screenshot again at each turn |
//! | `processor` | One model's processor, with its settings and its cache |

mod cache;
mod decode;
mod fetch;
mod layout;
mod processor;
mod processor_config;
mod processors;
mod resize;
mod source;

pub(crate) use self::fetch::Fetcher;
pub(crate) use self::processor::{ImageProcessor, PlannedImage, TEXT_ONLY_ADVICE, Tiles};
pub(crate) use self::processor_config::{PROCESSOR_FILES, has_vision_encoder};
pub(crate) use self::processors::ImageTokens;
pub(crate) use self::source::{Location, locate};
