//! Encodes the images that the scheduler asks for, in time slices between steps, and caches the results.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hilt_kernels::{Device, DeviceError, Operation};

use super::config::{EngineConfig, VisionConfig};
use super::image_input::ImageInput;
use super::lru::Lru;
use super::prompt_images::ImageKey;
use super::runner::require_operations;
use super::scheduler::Scheduler;
use crate::error::StartError;
use crate::model::{Checkpoint, ImageEmbeddings, ImageProgress, Lane, ModelSpec, TowerLimits, VisionSpec, VisionTower};

/// The assumed multiply-adds per second before any have been timed. It is low, so that the first slice is short on any
/// device.
const FIRST_RATE: f64 = 5e9;
/// The most that one slice raises the rate by. Work is only estimated, and a rate that is too high would stall the streams.
const MAX_RATE_GROWTH: f64 = 1.5;

pub(super) struct ImageEncoder<D: Device> {
    /// The encoder's own device handle. It uses the same hardware as the decoder, but runs separate steps.
    device: D,
    tower: VisionTower<D>,
    pub(super) input: Arc<ImageInput>,
    /// For each [`Lane`], the partly encoded image, if any.
    lanes: [Option<Encoding>; 2],
    /// The number of time slices so far. The lanes take slices in turn.
    slices: u64,
    cache: Lru<ImageKey, Arc<ImageEmbeddings>>,
    /// The multiply-adds that the device does in a second, as far as is known.
    rate: f64,
}

struct Encoding {
    key: ImageKey,
    tokens: usize,
    progress: ImageProgress,
}

/// The budget of one time slice.
#[derive(Clone, Copy)]
pub(super) struct Slice {
    pub(super) time: Option<Duration>,
    /// The budget in multiply-adds. It is used only if `time` is `None`.
    pub(super) work: f64,
}

impl<D: Device> ImageEncoder<D> {
    /// Loads the vision encoder of the model at `path`, if `config` asks for it and the model has one. Also returns the
    /// files of its weights.
    ///
    /// A model whose encoder cannot be loaded is still of use for text, so that is only a warning.
    pub(super) fn load(
        device: &D,
        path: &Path,
        decoder: &ModelSpec,
        config: &EngineConfig,
    ) -> Option<(Self, Checkpoint)> {
        let vision = config.vision?;
        let load = || {
            let Some((spec, checkpoint)) = VisionSpec::open(path, decoder)? else { return Ok(None) };
            Ok(Some((Self::new(device, (spec, &checkpoint), decoder, vision, config)?, checkpoint)))
        };
        load().unwrap_or_else(|error: StartError| {
            tracing::warn!("the model reads only text, since its vision encoder could not be loaded: {error}");
            None
        })
    }

    fn new(
        device: &D,
        (spec, checkpoint): (VisionSpec, &Checkpoint),
        decoder: &ModelSpec,
        vision: VisionConfig,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let for_weights = checkpoint.has_encoded_weights().then_some(Operation::EncodedWeights);
        let operations = VisionTower::<D>::OPERATIONS.into_iter().chain([Operation::Share]).chain(for_weights);
        require_operations(device, operations.map(|operation| (operation, "it has a vision encoder")))?;

        let max_tokens = config.max_image_tokens(decoder);
        let piece_rows = config.max_num_tokens.min(EngineConfig::MAX_STEP_TOKENS);
        let limits = TowerLimits { image_tokens: max_tokens, piece_rows, width: decoder.hidden };
        let mut device = device.share()?;
        let tower = VisionTower::load(&mut device, &spec, checkpoint, limits)?;
        tracing::info!("vision encoder: images or tiles of up to {max_tokens} tokens");
        Ok(Self {
            device,
            tower,
            input: Arc::new(ImageInput { spec, max_tokens }),
            lanes: [None, None],
            slices: 0,
            cache: Lru::new(vision.cache_bytes as u64),
            rate: FIRST_RATE,
        })
    }

    /// Encodes for one time slice, or until a sequence has all the images that it was waiting for. Returns how many
    /// images were finished.
    pub(super) fn run<T>(&mut self, scheduler: &mut Scheduler<T>, slice: Slice) -> Result<u64, DeviceError> {
        for lane in &mut self.lanes {
            lane.take_if(|image| !scheduler.lacks_image(|key| key == image.key));
        }
        if scheduler.provide_images(|key| self.cache.touch(key).then(|| self.cache.get(key).cloned())?) {
            return Ok(0);
        }
        let mut work_left = slice.time.map_or(slice.work, |time| self.rate * time.as_secs_f64());
        let mut finished = 0;
        self.slices += 1;
        loop {
            let Some((lane, mut image)) = self.next(scheduler) else { return Ok(finished) };
            work_left -= self.advance(&mut image.progress, work_left)?;
            if !image.progress.is_finished() {
                self.lanes[lane as usize] = Some(image);
                return Ok(finished);
            }
            finished += 1;
            let key = image.key;
            let embeddings = Arc::new(image.progress.into_embeddings());
            let bytes = embeddings.bytes() as u64;
            if self.cache.can_hold(bytes) {
                self.cache.insert(key, embeddings.clone(), bytes);
            }
            if scheduler.provide_images(|wanted| (wanted == key).then(|| embeddings.clone())) || work_left <= 0.0 {
                return Ok(finished);
            }
        }
    }

    /// Takes the image to work on out of its lane, or begins one.
    ///
    /// A large image can take minutes. So every other slice goes to a much smaller one, if any is waiting.
    fn next<T>(&mut self, scheduler: &mut Scheduler<T>) -> Option<(Lane, Encoding)> {
        let [main, overtaking] = &mut self.lanes;
        let mut begin = |lane, max_tokens| {
            let image = scheduler.next_image(max_tokens)?;
            let progress = self.tower.begin(image.pixels, lane);
            Some(Encoding { key: image.key, tokens: image.tokens.len(), progress })
        };
        if main.is_none() || self.slices % 2 == 1 {
            let begin_smaller = || begin(Lane::Overtaking, main.as_ref()?.tokens / Lane::OVERTAKING_RATIO);
            if let Some(image) = overtaking.take().or_else(begin_smaller) {
                return Some((Lane::Overtaking, image));
            }
        }
        Some((Lane::Main, main.take().or_else(|| begin(Lane::Main, usize::MAX))?))
    }

    /// Does about `work` multiply-adds on an image, and updates the measured rate. Returns the work done.
    fn advance(&mut self, image: &mut ImageProgress, work: f64) -> Result<f64, DeviceError> {
        let started = Instant::now();
        let done = self.tower.advance(&mut self.device, image, work)?;
        let rate = done / started.elapsed().as_secs_f64().max(1e-6);
        self.rate = f64::midpoint(self.rate, rate).min(MAX_RATE_GROWTH * self.rate);
        Ok(done)
    }
}
