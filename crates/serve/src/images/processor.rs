//! One model's image processor, with the operator's settings and a cache.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hilt_executor::model::LoadError;
use hilt_executor::{Pixels, VisionConfig};
use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, Image, ImageSource};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::cache::{Key, TileCache};
use super::decode::{DecodeError, decode, read_size};
use super::layout::{Layout, Size};
use super::processor_config::{PixelFormat, family_of, read_keys};
use super::processors::{Family, ImageTokens, Processor, ProcessorKeys};
use super::resize::cut_tiles;
use crate::config::{ImageSettings, Settings};

const KWARGS: &str = "mm_processor_kwargs";
/// The advice appended to the error when a model's image support cannot be loaded.
pub(crate) const TEXT_ONLY_ADVICE: &str = "`--limit-mm-per-prompt image=0` serves the model without images";

pub(crate) struct ImageProcessor {
    family: &'static Family,
    keys: ProcessorKeys,
    /// The processor built from `keys`.
    processor: Box<dyn Processor>,
    format: PixelFormat,
    settings: ImageSettings,
    max_pixels: usize,
    cache: Mutex<TileCache>,
}

/// An image whose header has been read, so its token count is known, but whose pixels are not yet decoded.
pub(crate) struct PlannedImage {
    file: Arc<[u8]>,
    /// The file's SHA-256, once its tiles have been asked for.
    digest: OnceLock<[u8; 32]>,
    size: Size,
    layout: Layout,
    /// The request field that holds the image.
    pub(crate) param: String,
}

/// The pixels of each tile of an image.
pub(crate) type Tiles = Vec<Arc<Pixels>>;

impl ImageProcessor {
    /// Returns `None` if the model is text-only or images are disabled. `named_tokens` are the tokenizer's named
    /// special tokens, such as `image_token`.
    pub(crate) fn load(
        folder: &Path,
        named_tokens: &Map<String, Value>,
        settings: &Settings,
    ) -> Result<Option<Self>, LoadError> {
        let Some(family) = family_of(folder)?.filter(|_| settings.images.max_images > 0) else { return Ok(None) };
        let Some(mut keys) = read_keys(folder, family)? else { return Ok(None) };
        keys.set(named_tokens);
        let unusable = |cause: String| {
            LoadError::new(folder, format!("its image processor cannot be used: {cause}; {TEXT_ONLY_ADVICE}"))
        };
        let keys = adjusted(family, &keys, &settings.images.processor_kwargs)
            .map_err(|cause| LoadError::new(folder, format!("{KWARGS}: {cause}")))?;
        Ok(Some(Self {
            family,
            processor: (family.build)(&keys).map_err(unusable)?,
            format: PixelFormat::new(&keys).map_err(unusable)?,
            keys,
            settings: settings.images.clone(),
            max_pixels: settings.limits.max_image_pixels,
            cache: Mutex::new(TileCache::new(settings.images.processor_cache_bytes)),
        }))
    }

    /// What an engine needs to encode this processor's images.
    pub(crate) fn vision_config(&self) -> VisionConfig {
        let mut config = VisionConfig::new(self.processor.max_tile_tokens());
        config.cache_bytes = self.settings.encoder_cache_bytes;
        config
    }

    pub(crate) fn tokens(&self) -> ImageTokens {
        self.processor.tokens()
    }

    pub(crate) fn max_images(&self) -> usize {
        self.settings.max_images
    }

    /// Rejects too many images as a prompt that is too long. An agent responds to that error by shortening its history,
    /// which also drops images.
    pub(crate) fn check_count(&self, conversation: &Conversation) -> Result<(), ApiError> {
        let count = conversation.images().count();
        let limit = self.max_images();
        if count > limit {
            let cause = format!("it has {count} images, and this server's --limit-mm-per-prompt allows {limit}");
            return Err(ApiError::too_long("messages", cause));
        }
        Ok(())
    }

    /// Reads the headers of a conversation's images, whose files must have been loaded.
    pub(crate) fn plan(&self, conversation: &Conversation) -> Result<Vec<PlannedImage>, ApiError> {
        self.check_count(conversation)?;
        let kwargs = &conversation.image_processor_kwargs;
        let requested = adjusted(self.family, &self.keys, kwargs).and_then(|keys| (self.family.build)(&keys));
        let requested = requested.map_err(|cause| ApiError::invalid(KWARGS, cause))?;
        conversation.images().map(|image| self.plan_image(image, &*requested)).collect()
    }

    fn plan_image(&self, image: &Image, requested: &dyn Processor) -> Result<PlannedImage, ApiError> {
        let param = &image.param;
        let ImageSource::File(file) = image.source.clone()? else {
            return Err(ApiError::internal(format!("the image at {param} has not been loaded")));
        };
        let size = read_size(&file, self.max_pixels).map_err(|error| self.explain(error, param))?;
        let layout = requested.layout(size, image.is_low_detail).map_err(|cause| ApiError::invalid(param, cause))?;
        // The operator's processor settings are an upper limit, whereas the model's own settings are only defaults.
        if !self.settings.processor_kwargs.is_empty()
            && let Ok(usual) = self.processor.layout(size, false)
            && layout.placeholder_tokens() > usual.placeholder_tokens()
        {
            let cause = "they give an image more tokens than this server's --mm-processor-kwargs do";
            return Err(ApiError::invalid(KWARGS, cause));
        }
        Ok(PlannedImage { file, digest: OnceLock::new(), size, layout, param: param.clone() })
    }

    /// The image's tiles, if they are cached. This hashes the image file.
    pub(crate) fn cached_tiles(&self, image: &PlannedImage) -> Option<Tiles> {
        let key = image.cache_key();
        self.cache().get(&key)
    }

    /// Decodes and resizes an image. This may take a second, and memory for all its pixels.
    pub(crate) fn make_tiles(&self, image: &PlannedImage) -> Result<Tiles, ApiError> {
        // An identical image ahead in the queue may have filled the cache meanwhile.
        if let Some(tiles) = self.cached_tiles(image) {
            return Ok(tiles);
        }
        let picture = decode(&image.file, self.max_pixels).map_err(|error| self.explain(error, &image.param))?;
        let tiles = cut_tiles(picture, &image.layout, self.format)
            .map_err(|cause| ApiError::invalid(&image.param, format!("the image cannot be resized: {cause}")))?;
        let key = image.cache_key();
        self.cache().insert(key, tiles.clone());
        Ok(tiles)
    }

    fn explain(&self, error: DecodeError, param: &str) -> ApiError {
        match error {
            DecodeError::Invalid(cause) => ApiError::invalid(param, cause),
            DecodeError::TooManyPixels(Size { width, height }) => {
                let cause = format!("the image is {width} by {height}, which is above {} pixels", self.max_pixels);
                ApiError::invalid(param, cause).past("max_image_pixels")
            }
        }
    }

    fn cache(&self) -> MutexGuard<'_, TileCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `keys` with `mm_processor_kwargs` on top.
fn adjusted(family: &Family, keys: &ProcessorKeys, kwargs: &Map<String, Value>) -> Result<ProcessorKeys, String> {
    if let Some(name) = kwargs.keys().find(|name| !family.adjustable_keys.contains(&name.as_str())) {
        return Err(format!("`{name}` cannot be set; this model takes {}", family.adjustable_keys.join(", ")));
    }
    let mut keys = keys.clone();
    keys.set(kwargs);
    Ok(keys)
}

impl PlannedImage {
    /// The text that represents the image in a prompt. It contains one placeholder token for each tile.
    pub(crate) fn text(&self) -> &str {
        &self.layout.text
    }

    /// How many placeholder tokens each tile fills.
    pub(crate) fn tile_tokens(&self) -> impl Iterator<Item = usize> {
        self.layout.tiles.iter().map(|tile| tile.tokens)
    }

    pub(crate) fn file_bytes(&self) -> usize {
        self.file.len()
    }

    /// The pixels that its file holds.
    pub(crate) fn decoded_pixels(&self) -> usize {
        self.size.pixels()
    }

    /// The memory that its tiles will take.
    pub(crate) fn tile_bytes(&self) -> usize {
        self.layout.tiles.iter().map(|tile| 3 * tile.size.pixels()).sum()
    }

    fn cache_key(&self) -> Key {
        (*self.digest.get_or_init(|| Sha256::digest(&self.file).into()), self.layout.clone())
    }
}
