//! The limits that a model puts on images, and how images are added to a step.

use hilt_kernels::Input;

use super::scheduler::{Chunk, Scheduler};
use crate::model::{Step, VisionSpec};
use crate::{Image, Request};

pub(super) struct ImageInput {
    pub(super) spec: VisionSpec,
    /// The most tokens that one image may fill.
    pub(super) max_tokens: usize,
}

impl ImageInput {
    /// Says why the request's images cannot be run, if they cannot.
    pub(super) fn check(&self, request: &Request) -> Result<(), String> {
        let mut earliest = 0;
        for Image { tokens, pixels } in &request.images {
            let wanted = self.spec.count_tokens(pixels)?;
            if wanted > self.max_tokens {
                return Err(format!("it would fill {wanted} tokens, and the most is {}", self.max_tokens));
            }
            if tokens.len() != wanted {
                return Err(format!("it fills {wanted} tokens, but the prompt gives it {}", tokens.len()));
            }
            if tokens.start < earliest || tokens.end > request.prompt.len() {
                return Err("its tokens must be in the prompt, and after those of the image before it".into());
            }
            earliest = tokens.end;
        }
        Ok(())
    }

    /// Whether the tokens of an image must all be in one step.
    pub(super) fn keeps_images_whole(&self) -> bool {
        self.spec.in_decoder.bidirectional.is_some()
    }

    /// Adds the image embeddings and any M-RoPE positions of these chunks to `step`.
    pub(super) fn add_to_step<'a, T>(
        &self,
        scheduler: &Scheduler<T>,
        chunks: impl Iterator<Item = &'a Chunk> + Clone,
        step: &mut Step,
    ) {
        if chunks.clone().all(|chunk| scheduler.sequence(chunk).images.is_empty()) {
            return;
        }
        let in_decoder = self.spec.in_decoder;
        let mut first_row = 0;
        for chunk in chunks {
            let images = &scheduler.sequence(chunk).images;
            step.images.extend(images.rows_in_step(chunk.positions.clone(), first_row));
            if in_decoder.mrope_sections.is_some() {
                step.mrope_positions
                    .extend(images.mrope_positions(chunk.rows(), |pixels| self.spec.token_grid(pixels)));
            }
            first_row += chunk.rows().len();
        }
        for image in &step.images {
            step.batch.tokens[image.rows.clone()].fill(Input::Token(in_decoder.stand_in_token));
        }
    }
}
