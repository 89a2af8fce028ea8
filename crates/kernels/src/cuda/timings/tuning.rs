//! Finds the fastest tiling of each layer of a model, by timing them all.

use std::time::Duration;

use super::{NO_HEADS, compare};
use crate::DeviceError;
use crate::cuda::experts::Experts;
use crate::cuda::gemm::{Layer, TUNED_ROWS, TileTable};
use crate::cuda::matrix::Matrix;
use crate::cuda::{Buffer, Cuda, Target};

/// A tiling replaces the estimated one only if it takes less than this share of its time. Smaller gains may be noise.
const CLEAR_GAIN: f64 = 0.98;
/// A layer is tuned only up to the row count that gives it this many outputs in all. Only an output head would exceed
/// this, and it never gets that many rows.
const MOST_OUTPUTS: usize = 1 << 28;

/// A copy of a layer that has been loaded.
pub(crate) enum Specimen {
    Dense(Matrix),
    Experts(Experts),
}

impl Specimen {
    fn layer(&self) -> Layer {
        match self {
            Self::Dense(matrix) => Layer { shape: matrix.shape, experts: None },
            Self::Experts(experts) => experts.as_layer(),
        }
    }
}

impl Cuda {
    /// Tunes the layers that `load` loads, for steps of up to `most_rows`, and gives the device's table with their entries.
    /// Only Hopper's kernels have tiles to choose from. `spread` and `span` are as in [`time_linear`](Self::time_linear).
    pub fn tune<E: From<DeviceError>>(
        &mut self,
        load: impl FnOnce(&mut Self) -> Result<(), E>,
        most_rows: usize,
        spread: usize,
        span: Duration,
    ) -> Result<TileTable, E> {
        self.specimens = Some(Vec::new());
        let loaded = load(self);
        let specimens = self.specimens.take().unwrap_or_default();
        loaded?;
        for specimen in specimens {
            self.tune_layer(&specimen, most_rows, spread, span)?;
        }
        Ok(self.tilings.table.clone())
    }

    pub(crate) fn keep_dense_specimen(&mut self, matrix: &Matrix) -> Result<(), DeviceError> {
        if self.wants_specimen(Layer { shape: matrix.shape, experts: None }) {
            let copy = Specimen::Dense(matrix.duplicate(&self.gpu)?);
            self.specimens.get_or_insert_default().push(copy);
        }
        Ok(())
    }

    pub(crate) fn keep_experts_specimen(&mut self, experts: &Experts) -> Result<(), DeviceError> {
        // The experts' matrices were recorded as dense layers while they loaded, so remove those entries.
        let shapes = experts.shapes();
        if let Some(specimens) = &mut self.specimens {
            specimens.retain(|kept| !matches!(kept, Specimen::Dense(matrix) if shapes.contains(&matrix.shape)));
        }
        if self.wants_specimen(experts.as_layer()) && self.has_choice_of_tiles(&shapes) {
            let copies = experts.experts.iter().map(|expert| self.copy_of_expert(expert)).collect::<Result<_, _>>()?;
            let copy = Experts::new(
                &self.gpu,
                copies,
                [0, experts.experts.len()],
                experts.routing,
                &mut self.expert_activations,
            )?;
            self.specimens.get_or_insert_default().push(Specimen::Experts(copy));
        }
        Ok(())
    }

    fn wants_specimen(&self, layer: Layer) -> bool {
        let is_new =
            self.specimens.as_ref().is_some_and(|specimens| specimens.iter().all(|kept| kept.layer() != layer));
        is_new && self.kernels_for(layer.shape) == Target::Hopper
    }

    fn tune_layer(
        &mut self,
        specimen: &Specimen,
        most_rows: usize,
        spread: usize,
        span: Duration,
    ) -> Result<(), DeviceError> {
        let layer = specimen.layer();
        tracing::info!("tuning {}", layer.name());
        let (matrices, width, choices) = match specimen {
            Specimen::Dense(matrix) => (self.copies_of(matrix, spread)?, layer.shape.outputs, 1),
            Specimen::Experts(experts) => (Vec::new(), layer.shape.inputs, experts.experts.len()),
        };
        let most_rows = most_rows.min(MOST_OUTPUTS / width).min(TUNED_ROWS[TUNED_ROWS.len() - 1]);
        let inputs = self.random_inputs(most_rows, layer.shape)?;
        let scores = self.random_buffer(most_rows, choices)?;
        let out = Buffer::new(&self.gpu, most_rows, width)?;

        for rows in TUNED_ROWS.into_iter().filter(|&rows| rows <= most_rows) {
            self.begin_timed_step(NO_HEADS, rows, &[rows])?;
            let mut work = |cuda: &mut Self, turn: usize| match specimen {
                Specimen::Dense(_) => cuda.multiply_turn(&inputs, rows, &matrices, turn, &out),
                Specimen::Experts(experts) => {
                    cuda.mix(&inputs.x, &scores, experts, &out);
                    Ok(())
                }
            };
            let estimated = layer.estimate(rows, self.gpu.multiprocessors);
            let mut expected = None;
            let mut best = (Duration::MAX, estimated);
            let others = layer
                .promising_tilings(rows, self.gpu.multiprocessors)
                .into_iter()
                .filter(|&tiling| tiling != estimated);
            for tiling in std::iter::once(estimated).chain(others) {
                self.tilings.set(layer, rows, tiling);
                self.scale_columns(&out, width, 0.0, None);
                work(self, 0)?;
                let got = self.read_row(&out, rows - 1)?;
                compare(
                    &format!("{} with {tiling:?}", layer.name()),
                    &got,
                    expected.get_or_insert_with(|| got.clone()),
                )?;
                let [time] = self.race([&mut work], span)?;
                let time = if tiling == estimated { time.mul_f64(CLEAR_GAIN) } else { time };
                if time < best.0 {
                    best = (time, tiling);
                }
            }
            self.tilings.set(layer, rows, best.1);
        }
        Ok(())
    }
}
