//! A linear module that has been found in a checkpoint, and can still be changed before it is loaded.

use hilt_kernels::{Device, Dtype};

use crate::model::adapter::TargetModule;
use crate::model::checkpoint::StoredMatrix;
use crate::model::selection::Selection;

pub(super) struct Projection<'a> {
    pub(super) weights: StoredMatrix<'a>,
    /// Where its rows come from, and its bias.
    pub(super) module: TargetModule,
}

impl Projection<'_> {
    /// Keeps only these outputs, in this order.
    pub(super) fn select(self, outputs: impl IntoIterator<Item = usize>) -> Self {
        let outputs: Vec<usize> = outputs.into_iter().collect();
        if outputs.iter().copied().eq(0..self.weights.rows) {
            return self;
        }
        let earlier = self.module.outputs();
        let selection = Some(outputs.iter().map(|&output| earlier[output]).collect());
        Self { weights: self.weights.select_rows(outputs), module: TargetModule { selection, ..self.module } }
    }

    /// Like `select`, for projections that will be fused. `outputs` indexes their concatenated outputs.
    pub(super) fn select_among(projections: Vec<Self>, outputs: &Selection) -> Vec<Self> {
        let mut selected = Vec::new();
        let mut first = 0;
        for projection in projections {
            let own = first..first + projection.weights.rows;
            first = own.end;
            selected.push(projection.select(outputs.iter().filter(|row| own.contains(row)).map(|row| row - own.start)));
        }
        selected
    }

    /// Keeps only these inputs, in this order. `device` is where the projection will be loaded.
    pub(super) fn select_inputs(self, inputs: Selection, device: &impl Device) -> Self {
        let weights = self.weights.select_inputs(&inputs, widened_type(device));
        Self { weights, module: TargetModule { inputs: (!inputs.is_all()).then_some(inputs), ..self.module } }
    }

    /// Drops the bias unless `keeps_bias` is set. When the ranks' outputs are summed, only one rank may keep it.
    pub(super) fn with_bias_if(mut self, keeps_bias: bool) -> Self {
        if !keeps_bias {
            self.module.bias.clear();
        }
        self
    }

    /// The bias of each of its outputs. It is empty if the module has none.
    pub(super) fn bias(&self) -> Vec<f32> {
        self.module.outputs().into_iter().filter_map(|output| self.module.bias.get(output).copied()).collect()
    }

    /// The same projection with its weights in another type of float.
    pub(super) fn converted(self, dtype: Dtype) -> Self {
        Self { weights: self.weights.converted(dtype), ..self }
    }
}

/// The float type for quantized weights that have to be dequantized.
pub(super) fn widened_type(device: &impl Device) -> Dtype {
    if device.precision() == Dtype::F32 { Dtype::F32 } else { Dtype::F16 }
}
