//! Moves named tensors from a checkpoint onto a device.

use hilt_kernels::{Device, DeviceError, Gate, MatrixSource};

use super::Checkpoint;
use crate::StartError;

pub(super) struct Loader<'a, D> {
    pub(super) device: &'a mut D,
    pub(super) checkpoint: &'a Checkpoint,
    /// Goes before every name, with its trailing dot.
    pub(super) prefix: String,
}

impl<D: Device> Loader<'_, D> {
    pub(super) fn within(&mut self, module: &str) -> Loader<'_, D> {
        Loader { device: self.device, checkpoint: self.checkpoint, prefix: format!("{}{module}.", self.prefix) }
    }

    pub(super) fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector, StartError> {
        let values = self.values(name, &[len])?;
        Ok(self.device.load_vector(&values)?)
    }

    /// Stacks linear layers, each given by name and outputs, into one matrix.
    pub(super) fn linear(
        &mut self,
        modules: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
        gate: Option<Gate>,
    ) -> Result<D::Matrix, StartError> {
        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        for &(module, outputs) in modules {
            parts.push(self.checkpoint.tensor(&format!("{}{module}.weight", self.prefix), &[outputs, inputs])?);
            if has_bias {
                bias.extend(self.values(&format!("{module}.bias"), &[outputs])?);
            }
        }
        let dtype = parts[0].dtype;
        if parts.iter().any(|part| part.dtype != dtype) {
            let names: Vec<_> = modules.iter().map(|(module, _)| format!("`{}{module}`", self.prefix)).collect();
            return Err(self.checkpoint.error(format!("{} must have one type", names.join(" and "))).into());
        }

        let read = |first_row: usize, mut out: &mut [u8]| {
            let mut offset = first_row * inputs * dtype.size();
            for part in &parts {
                let (now, later) = out.split_at_mut(part.len().saturating_sub(offset).min(out.len()));
                part.read_at(offset, now)?;
                (out, offset) = (later, offset.saturating_sub(part.len()));
            }
            Ok(())
        };
        let rows = modules.iter().map(|(_, outputs)| outputs).sum();
        let bias = has_bias.then_some(bias.as_slice());
        Ok(self.device.load_matrix(&MatrixSource { dtype, rows, inputs, read: &read, bias, gate })?)
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, StartError> {
        Ok(self.checkpoint.tensor(&format!("{}{name}", self.prefix), shape)?.to_f32().map_err(DeviceError::from)?)
    }
}
