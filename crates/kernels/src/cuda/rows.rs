//! The launches of the kernels that go row by row, and the grids that they use.

use std::mem::offset_of;

use bytemuck::Zeroable;

use super::driver::{Array, Grid, Launch, Output, Ptr};
use super::matrix::{Layout, Matrix};
use super::{
    Angles, Buffer, Cuda, EncodedGather, Gather, HeadNorm, MAX_THREADS, Norm, PICKED, PackedGather, ROW_THREADS,
};
use crate::{Heads, Input};

fn by_row(rows: usize) -> Grid {
    Grid([rows, 1, 1], ROW_THREADS, 0)
}

/// A block for each row, with a thread for each eight of its elements.
pub(super) fn by_eights(rows: usize, width: usize) -> Grid {
    Grid([rows, 1, 1], (width.div_ceil(8).next_multiple_of(32) as u32).min(MAX_THREADS), 0)
}

/// A warp for each head of each row.
pub(super) fn by_head(rows: usize, heads: usize) -> Grid {
    Grid([rows, heads.div_ceil(ROW_THREADS as usize / 32), 1], ROW_THREADS, 0)
}

impl Cuda {
    pub(super) fn look_up(&mut self, table: &Matrix, out: &Buffer) {
        assert!(table.shape.inputs == out.width && table.shape.gate.is_none() && table.shape.layout != Layout::Mxfp4);
        self.assert_rows(&[out]);
        let limits = self.reserved().limits;
        for input in &self.step.batch.tokens {
            let is_known = match *input {
                Input::Token(token) => (token as usize) < table.tokens().min(PICKED as usize),
                Input::Picked(index) => index < limits.rows && limits.vocab <= table.tokens(),
            };
            assert!(is_known, "the table has no row for {input:?}");
        }
        match table.whole_table {
            Some(tokens) => self.look_up_share(table, tokens, out),
            None => self.copy_table_rows(table, self.step.tokens, out),
        }
    }

    /// For each row of the step, copies the table's row that `indices` names.
    pub(super) fn copy_table_rows(&mut self, table: &Matrix, indices: Ptr<u32>, out: &Buffer) {
        let from = table.data.ptr.cast();
        let picked = self.reserved().picker.picked.ptr;
        let gather = Gather { from, indices, picked, to: out.data.ptr, stride: out.stride() as u64 };
        if table.shape.layout == Layout::Encoded {
            let parameters = EncodedGather { gather, padded_rows: table.shape.rows() as u64 };
            self.launch("embed_encoded", by_row(self.step.rows), parameters);
        } else if let Layout::Packed(packing) = table.shape.layout {
            let order = if table.shape.is_reordered {
                table.data.ptr.add(table.shape.order_offset()).cast()
            } else {
                Ptr::NULL
            };
            let parameters = PackedGather { gather, chunks: table.shape.chunks(), order };
            self.launch(packing.embedding_kernel(), by_row(self.step.rows), parameters);
        } else {
            self.launch("embed", by_eights(self.step.rows, out.width), gather);
        }
    }

    /// Sends a flag for each sequence to the device, as a byte for each row.
    pub(super) fn row_flags(&mut self, of_sequences: &[bool]) -> Ptr<u8> {
        let mut flags: Vec<u8> = self.step.batch.spread_over_rows(of_sequences).into_iter().map(u8::from).collect();
        flags.resize(self.step.rows, 0);
        self.queue().fixed_table(&flags)
    }

    /// Rows whose flag in `is_long` is set get the second `frequencies`. It may be null.
    pub(super) fn write_angles(&mut self, frequencies: [&Array<f32>; 2], is_long: Ptr<u8>, scale: f32, out: &Buffer) {
        let parameters = self.angles(frequencies, is_long, scale, out);
        self.launch("rope_angles", by_row(self.step.rows), parameters);
    }

    pub(super) fn write_axial_angles(
        &mut self,
        [frequencies, axes]: [&Array<f32>; 2],
        positions: &[[u32; 3]],
        scale: f32,
        out: &Buffer,
    ) {
        assert!(positions.len() == self.step.batch.tokens.len() && axes.len() == frequencies.len());
        let mut positions = positions.to_vec();
        positions.resize(self.step.rows, [0; 3]);
        let parameters = Angles {
            positions: self.queue().fixed_table(positions.as_flattened()),
            axes: axes.ptr,
            ..self.angles([frequencies; 2], Ptr::NULL, scale, out)
        };
        self.launch("rope_angles", by_row(self.step.rows), parameters);
    }

    fn angles(&self, frequencies: [&Array<f32>; 2], is_long: Ptr<u8>, scale: f32, out: &Buffer) -> Angles {
        assert!(frequencies.iter().all(|frequencies| out.width / 2 <= frequencies.len()));
        self.assert_rows(&[out]);
        Angles {
            positions: self.step.positions,
            frequencies: frequencies[0].ptr,
            long_frequencies: frequencies[1].ptr,
            is_long,
            axes: Ptr::NULL,
            out: out.data.ptr,
            stride: out.stride() as u64,
            pairs: out.width as u32 / 2,
            scale,
        }
    }

    pub(super) fn norm_rows(&mut self, x: &Buffer, weight: &Array<f32>, eps: f32, out: &Buffer) {
        assert!(x.width == out.width && x.stride() == weight.len());
        self.assert_rows(&[x, out]);
        let stride = x.stride() as u64;
        let width = x.width as u32;
        let parameters = Norm {
            x: x.data.ptr,
            out: out.data.ptr,
            weight: weight.ptr,
            quantized: Zeroable::zeroed(),
            stride,
            width,
            eps,
        };
        let output = Output {
            buffer: out.data.ptr,
            quantized_at: offset_of!(Norm, quantized),
            buffer_at: None,
            has_row_scales: true,
        };
        let launch = Launch::new("rms_norm", by_eights(self.step.rows, x.width), parameters);
        self.queue().push(launch.with_output(Some(output)));
    }

    pub(super) fn norm_heads(&mut self, qkv: &Buffer, heads: Heads, weights: &[Array<f32>; 2], eps: f32) {
        assert!(qkv.width == heads.qkv_width() && weights.iter().all(|weight| weight.len() >= heads.dim));
        self.assert_rows(&[qkv]);
        let parameters = HeadNorm {
            qkv: qkv.data.ptr,
            query_weight: weights[0].ptr,
            key_weight: weights[1].ptr,
            stride: qkv.stride() as u64,
            query_heads: heads.query as u32,
            heads: (heads.query + heads.kv) as u32,
            dim: heads.dim as u32,
            eps,
        };
        self.launch("qk_norm", by_head(self.step.rows, heads.query + heads.kv), parameters);
    }
}
