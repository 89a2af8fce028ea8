//! Moves named tensors from a checkpoint onto a device.

use hilt_kernels::{Device, Format, Gate, MXFP4_BLOCK, MatrixSource, Quantization};

use super::Checkpoint;
use crate::StartError;

pub(super) struct Loader<'a, D> {
    pub(super) device: &'a mut D,
    pub(super) checkpoint: &'a Checkpoint,
    /// Goes before every name, with its trailing dot.
    pub(super) prefix: String,
    pub(super) quantization: Quantization,
}

impl<D: Device> Loader<'_, D> {
    pub(super) fn within(&mut self, module: &str) -> Loader<'_, D> {
        Loader { prefix: format!("{}{module}.", self.prefix), ..self.with(self.quantization) }
    }

    pub(super) fn with(&mut self, quantization: Quantization) -> Loader<'_, D> {
        Loader { device: self.device, checkpoint: self.checkpoint, prefix: self.prefix.clone(), quantization }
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
            parts.push(self.checkpoint.floats(&format!("{}{module}.weight", self.prefix), &[outputs, inputs])?);
            if has_bias {
                bias.extend(self.values(&format!("{module}.bias"), &[outputs])?);
            }
        }
        let dtype = parts[0].1;
        if parts.iter().any(|part| part.1 != dtype) {
            let names: Vec<_> = modules.iter().map(|(module, _)| format!("`{}{module}`", self.prefix)).collect();
            return Err(self.checkpoint.error(format!("{} must have one type", names.join(" and "))).into());
        }

        let read = |first_row: usize, mut out: &mut [u8]| {
            let mut offset = first_row * inputs * dtype.size();
            for (part, _) in &parts {
                let (now, later) = out.split_at_mut(part.len().saturating_sub(offset).min(out.len()));
                part.read_at(offset, now).map_err(std::io::Error::other)?;
                (out, offset) = (later, offset.saturating_sub(part.len()));
            }
            Ok(())
        };
        let rows = modules.iter().map(|(_, outputs)| outputs).sum();
        let bias = has_bias.then_some(bias.as_slice());
        Ok(self.device.load_matrix(&MatrixSource {
            format: Format::Float(dtype),
            rows,
            inputs,
            read: &read,
            bias,
            gate,
            quantization: self.quantization,
        })?)
    }

    /// One linear layer of each of `count` experts, from gpt-oss's stacked tensors.
    ///
    /// In MXFP4 they are `[expert][row][input]`, and otherwise `[expert][input][row]`. With a gate, its rows
    /// alternate with those that it scales.
    pub(super) fn stacked(
        &mut self,
        name: &str,
        [count, rows, inputs]: [usize; 3],
        mxfp4: bool,
        gate: Option<Gate>,
    ) -> Result<Vec<D::Matrix>, StartError> {
        let biases = self.values(&format!("{name}_bias"), &[count, rows])?;
        let (name, blocks) = (format!("{}{name}", self.prefix), inputs / MXFP4_BLOCK);
        let (format, weights, scales) = if mxfp4 {
            let codes = self.checkpoint.bytes(&format!("{name}_blocks"), &[count, rows, blocks, MXFP4_BLOCK / 2])?;
            (Format::Mxfp4, codes, Some(self.checkpoint.bytes(&format!("{name}_scales"), &[count, rows, blocks])?))
        } else {
            let (weights, dtype) = self.checkpoint.floats(&name, &[count, inputs, rows])?;
            (Format::Float(dtype), weights, None)
        };
        let stored = |row: usize| if gate.is_some() { row % (rows / 2) * 2 + row / (rows / 2) } else { row };

        let mut matrices = Vec::new();
        for (expert, bias) in biases.chunks(rows).enumerate() {
            let weights = weights.read_part(expert, count)?;
            let scales = scales.as_ref().map(|scales| scales.read_part(expert, count)).transpose()?.unwrap_or_default();
            let read = |first_row: usize, out: &mut [u8]| {
                for (row, out) in (first_row..).map(stored).zip(out.chunks_exact_mut(format.row_bytes(inputs))) {
                    match format {
                        Format::Mxfp4 => {
                            let codes = weights.as_chunks::<{ MXFP4_BLOCK / 2 }>().0;
                            for (block, [scale, to @ ..]) in
                                (row * blocks..).zip(out.as_chunks_mut::<{ 1 + MXFP4_BLOCK / 2 }>().0)
                            {
                                (*scale, *to) = (scales[block], codes[block]);
                            }
                        }
                        Format::Float(dtype) => {
                            let column = weights.chunks_exact(dtype.size()).skip(row).step_by(rows);
                            out.chunks_exact_mut(dtype.size())
                                .zip(column)
                                .for_each(|(to, from)| to.copy_from_slice(from));
                        }
                    }
                }
                Ok(())
            };
            let bias: Vec<f32> = (0..rows).map(|row| bias[stored(row)]).collect();
            matrices.push(self.device.load_matrix(&MatrixSource {
                format,
                rows,
                inputs,
                read: &read,
                bias: Some(&bias),
                gate,
                quantization: self.quantization,
            })?);
        }
        Ok(matrices)
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, StartError> {
        let (tensor, dtype) = self.checkpoint.floats(&format!("{}{name}", self.prefix), shape)?;
        Ok(dtype.decode(&tensor.read_part(0, 1)?))
    }
}
