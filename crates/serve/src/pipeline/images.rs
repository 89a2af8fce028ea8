//! The two slow steps for a prompt's images: fetching their files and decoding their pixels.
//!
//! The prompt is rendered and validated in between, so no image is decoded for a prompt that is too long or is only
//! being counted.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use hilt_executor::Image;
use hilt_protocol::ApiError;
use hilt_protocol::conversation::ImageSource;
use tokio::sync::Semaphore;

use super::pool::Lane;
use super::prompt::PromptImages;
use super::{Pipeline, Prompt};
use crate::config::Settings;
use crate::images::{self, Fetcher, Location, PlannedImage, Tiles};
use crate::model::ModelVision;
use crate::telemetry::Caller;

/// How many of one request's images are worked on at once.
const CONCURRENT_IMAGES: usize = 4;

/// What the images of all a server's models share.
pub(super) struct ImageResources {
    fetcher: Fetcher,
    /// One permit for each pixel being decoded. There are enough for two images of the maximum size.
    decoding: Arc<Semaphore>,
}

impl ImageResources {
    pub(super) fn new(settings: &Settings) -> reqwest::Result<Self> {
        let decoding = Arc::new(Semaphore::new(2 * settings.limits.max_image_pixels));
        Ok(Self { fetcher: Fetcher::new(settings)?, decoding })
    }
}

impl Pipeline {
    /// Replaces each image URL in the prompt with the image's file.
    ///
    /// With `may_lose_turns`, the history will be truncated, so the prompt may have too many images for now. Only the
    /// images that could survive truncation are loaded.
    pub(super) async fn load_images(
        &self,
        prompt: &mut Prompt,
        may_lose_turns: bool,
        caller: &Caller,
    ) -> Result<(), ApiError> {
        let (Prompt::Chat { conversation, .. } | Prompt::Rendered { conversation, .. }) = prompt else { return Ok(()) };
        let Some(vision) = &self.text.vision else { return Ok(()) };
        if !may_lose_turns {
            vision.processor.check_count(conversation)?;
        }
        let excess = conversation.images().count().saturating_sub(vision.processor.max_images());
        let mut loads = Vec::new();
        for image in conversation.images_mut().skip(excess) {
            if let ImageSource::Url(url) = image.source.clone()? {
                loads.push(async move {
                    image.source = Ok(ImageSource::File(self.load_file(url, &image.param, caller).await?));
                    Ok::<_, ApiError>(())
                });
            }
        }
        stream::iter(loads).buffered(CONCURRENT_IMAGES).try_collect().await
    }

    async fn load_file(&self, url: Arc<str>, param: &str, caller: &Caller) -> Result<Arc<[u8]>, ApiError> {
        let max_bytes = self.admission.limits.max_image_bytes;
        let bytes = url.len();
        let locate = {
            let param = param.to_owned();
            move || images::locate(&url, max_bytes, &param)
        };
        match self.offload_sized(bytes, locate).await?? {
            // An inline image was already counted against the memory budget as part of the request body.
            Location::Inline(file) => Ok(file),
            Location::Remote(url) => {
                let reserve = |bytes| self.admission.memory.reserve_spare(caller, bytes);
                self.image_resources.fetcher.fetch(url, param, reserve).await
            }
        }
    }

    /// Converts the prompt's images to the executor's input. `max_tokens` is the largest tile that the executor
    /// accepts.
    pub(super) async fn make_pixels(
        &self,
        prompt: PromptImages,
        max_tokens: usize,
        caller: &Caller,
    ) -> Result<Vec<Image>, ApiError> {
        let PromptImages { images, tiles: places } = prompt;
        let Some(vision) = &self.text.vision else { return Ok(Vec::new()) };
        if let Some(place) = places.iter().find(|place| place.tokens.len() > max_tokens) {
            let tokens = place.tokens.len();
            let cause = format!("the image would take {tokens} tokens, and this server encodes at most {max_tokens}");
            return Err(ApiError::invalid(&images[place.image].param, cause));
        }
        let mut work = Vec::new();
        for places in places.chunk_by(|last, next| last.image == next.image) {
            let image = &images[places[0].image];
            work.push(async move {
                let tiles = self.tiles_of(image, vision, caller).await?;
                let placed =
                    places.iter().map(|place| Image::new(place.tokens.clone(), Arc::clone(&tiles[place.tile])));
                Ok::<_, ApiError>(Vec::from_iter(placed))
            });
        }
        stream::iter(work).buffered(CONCURRENT_IMAGES).try_concat().await
    }

    async fn tiles_of(
        &self,
        image: &Arc<PlannedImage>,
        vision: &Arc<ModelVision>,
        caller: &Caller,
    ) -> Result<Tiles, ApiError> {
        // Cached tiles count too, since the request keeps them alive after the cache evicts them.
        self.admission.memory.reserve_spare(caller, image.tile_bytes())?;
        let look_up = {
            let image = Arc::clone(image);
            let vision = Arc::clone(vision);
            move || vision.processor.cached_tiles(&image)
        };
        if let Some(tiles) = self.offload_sized(image.file_bytes(), look_up).await? {
            return Ok(tiles);
        }

        let permit = Arc::clone(&self.image_resources.decoding).acquire_many_owned(image.decoded_pixels() as u32).await;
        let image = Arc::clone(image);
        let vision = Arc::clone(vision);
        let make = move || {
            let _permit = permit;
            vision.processor.make_tiles(&image)
        };
        self.pool.run(Lane::Image, make).await?
    }
}
