//! Moves named tensors from a checkpoint onto a device.

use hilt_kernels::{Device, Dtype, Format, Gate, MXFP4_BLOCK, MatrixSource, Quantization};

use super::Checkpoint;
use super::checkpoint::Tensor;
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

    pub(super) fn has(&self, name: &str) -> bool {
        self.checkpoint.has(&format!("{}{name}", self.prefix))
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
        self.matrix(&parts, inputs, has_bias.then_some(&bias), gate)
    }

    /// One linear layer of each of `count` experts, from a tensor that is `[expert][row][input]`.
    pub(super) fn fused(
        &mut self,
        name: &str,
        shape @ [count, _, inputs]: [usize; 3],
        gate: Option<Gate>,
    ) -> Result<Vec<D::Matrix>, StartError> {
        let (weights, dtype) = self.checkpoint.floats(&format!("{}{name}", self.prefix), &shape)?;
        (0..count).map(|expert| self.matrix(&[(weights.part(expert, count), dtype)], inputs, None, gate)).collect()
    }

    /// A matrix with the rows of each part in turn. Parts of different types are widened to f32.
    fn matrix(
        &mut self,
        parts: &[(Tensor<'_>, Dtype)],
        inputs: usize,
        bias: Option<&[f32]>,
        gate: Option<Gate>,
    ) -> Result<D::Matrix, StartError> {
        let first_dtype = parts[0].1;
        let dtype = if parts.iter().all(|part| part.1 == first_dtype) { first_dtype } else { Dtype::F32 };
        let read = |first_row: usize, mut out: &mut [u8]| {
            // Offsets and lengths are in weights, since the parts' bytes may differ from those of `out`.
            let mut offset = first_row * inputs;
            for (part, stored) in parts {
                let part_len = part.len() / stored.size();
                let len = part_len.saturating_sub(offset).min(out.len() / dtype.size());
                let (now, later) = out.split_at_mut(len * dtype.size());
                if *stored == dtype {
                    part.read_at(offset * stored.size(), now).map_err(std::io::Error::other)?;
                } else {
                    let bytes =
                        part.read(offset * stored.size(), len * stored.size()).map_err(std::io::Error::other)?;
                    now.copy_from_slice(&dtype.encode(&stored.decode(&bytes)));
                }
                out = later;
                offset = offset.saturating_sub(part_len);
            }
            Ok(())
        };
        Ok(self.device.load_matrix(&MatrixSource {
            format: Format::Float(dtype),
            rows: parts.iter().map(|(part, stored)| part.len() / stored.size() / inputs).sum(),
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
