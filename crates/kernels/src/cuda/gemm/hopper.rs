//! Hopper's GEMMs: persistent blocks, for which the host chooses the kernel, the pipeline and how far tiles are shared.

use std::mem::offset_of;

use bytemuck::Zeroable;

use super::tiling::{ALL_SHARED_KIB, TILE_OUTPUTS, Tiling};
use super::{Groups, MIN_SLICE_STEPS};
use crate::cuda::driver::{Grid, Launch, Output};
use crate::cuda::matrix::{Layout, Shape};
use crate::cuda::{ADD_RESIDUAL, ALIGN, BAND, Fp8Rows, Gemm, HopperGemm, MAX_STAGES, PIPELINE_HEADER_BYTES};
use crate::packing::Packing;

/// `createpolicy`'s encodings, as CuTe has them.
const EVICT_NORMAL: u64 = 0x1000_0000_0000_0000;
const EVICT_FIRST: u64 = 0x12f0_0000_0000_0000;
/// A row of a box that TMA copies.
const ROW_BYTES: usize = 128;
/// The most sums in a tile of a narrow kernel.
const NARROW_SUMS: usize = 64 * TILE_OUTPUTS;

/// The name of the narrow kernel, and that of the wide one.
fn kernel_names(layout: Layout, is_double: bool) -> [&'static str; 2] {
    match layout {
        // bf16 tiles with doubled outputs always use the wide kernel.
        Layout::Bf16 if is_double => ["wgmma_wide_gated"; 2],
        Layout::Bf16 => ["wgmma_narrow", "wgmma_wide"],
        Layout::Mxfp4 => ["wgmma_narrow_mxfp4", "wgmma_wide_mxfp4"],
        Layout::Packed(Packing::Fp8 { .. }) if is_double => ["wgmma_narrow_gated_fp8", "wgmma_wide_gated_fp8"],
        Layout::Packed(Packing::Fp8 { .. }) => ["wgmma_narrow_fp8", "wgmma_wide_fp8"],
        Layout::Packed(Packing::Nvfp4) => ["wgmma_narrow_nvfp4", "wgmma_wide_nvfp4"],
        Layout::Packed(Packing::Affine4 { .. }) => ["wgmma_narrow_affine4", "wgmma_wide_affine4"],
        Layout::Packed(Packing::Table4(_)) => ["wgmma_narrow_table4", "wgmma_wide_table4"],
        Layout::Packed(Packing::TwoLevel4) => ["wgmma_narrow_two_level4", "wgmma_wide_two_level4"],
        Layout::Packed(Packing::Int8 { .. }) => ["wgmma_narrow_int8", "wgmma_wide_int8"],
        Layout::Encoded => unreachable!("Ampere's kernel reads encoded weights"),
    }
}

/// `fp8_rows` holds the input rows in FP8, if the weights are in FP8.
pub(super) fn launch(
    (parameters, fp8_rows): (Gemm, Fp8Rows),
    shape: Shape,
    groups: Option<Groups>,
    tiling: Tiling,
    multiprocessors: usize,
) -> Launch {
    let rows = parameters.rows as usize;
    // The kernels with double tiles add no residual.
    let outputs = if parameters.epilogue & ADD_RESIDUAL == 0 { tiling.outputs(shape) } else { TILE_OUTPUTS };
    let is_double = outputs > TILE_OUTPUTS;
    let is_narrow = tiling.rows * outputs <= NARROW_SUMS;
    let name = kernel_names(shape.layout, is_double)[usize::from(!is_narrow)];
    let (threads, blocks, shared_kib) = match is_narrow {
        // In FP8 one more warp loads the rows' scales.
        true => (if shape.is_fp8() { 320 } else { 288 }, tiling.blocks, tiling.shared_kib),
        false => (384, 1, ALL_SHARED_KIB),
    };

    let steps = shape.steps();
    let shortest_slice = MIN_SLICE_STEPS * ALIGN as usize / shape.step_inputs();
    let least_steps = steps.div_ceil(tiling.parts).max(shortest_slice).min(steps);
    let row_tiles = groups.map_or(rows.div_ceil(tiling.rows), |groups| groups.most_tiles);
    let all_steps = row_tiles * shape.rows().div_ceil(outputs) * steps;
    let blocks = (blocks * multiprocessors).min(all_steps.div_ceil(least_steps));

    // `Pipeline` in `hopper/pipeline.cuh` lays these out.
    let chunks = shape.chunks();
    let staging_bytes = 2 * ROW_BYTES * if is_double { tiling.rows.max(16) } else { 16 };
    let row_bytes = tiling.rows * ROW_BYTES * if shape.is_widened() { 2 } else { 1 };
    let factor_bytes = if shape.is_fp8() { tiling.rows.max(16) * size_of::<f32>() } else { 0 };
    let stage_bytes = outputs / BAND as usize * chunks.step_bytes as usize + row_bytes + factor_bytes;
    let fixed_bytes = PIPELINE_HEADER_BYTES as usize + staging_bytes;
    let stages = (((shared_kib << 10) - fixed_bytes) / stage_bytes).min(MAX_STAGES as usize);

    // An expert's tile is seldom full, so it is loaded in parts.
    let box_rows = if groups.is_some() { (tiling.rows / 4).max(8) } else { tiling.rows };
    let is_read_once = groups.map_or(row_tiles == 1, |_| is_narrow);
    let hopper = HopperGemm {
        gemm: Gemm { tile_rows: tiling.rows as u32, ..parameters },
        chunks,
        x: fp8_rows,
        quantized: Fp8Rows::zeroed(),
        weights_policy: if is_read_once { EVICT_FIRST } else { EVICT_NORMAL },
        box_rows: box_rows as u32,
        stages: stages as u32,
        early_steps: if groups.is_none_or(|groups| groups.are_settled) { stages as u32 } else { 0 },
        steps: steps as u32,
        least_steps: least_steps as u32,
        staging_bytes: staging_bytes as u32,
    };
    let output = is_double.then_some(Output {
        buffer: parameters.out.cast(),
        quantized_at: offset_of!(HopperGemm, quantized),
        buffer_at: Some(offset_of!(HopperGemm, gemm.out)),
        has_row_scales: false,
    });
    let grid = Grid([blocks, 1, 1], threads, (fixed_bytes + stages * stage_bytes) as u32);
    let launch = Launch::new(name, grid, hopper).with_output(output);
    let sizes = [rows, parameters.inputs as usize];
    match shape.is_fp8() {
        true => launch.with_tensor_map(fp8_rows.codes, sizes, box_rows),
        false => launch.with_tensor_map(parameters.x, sizes, box_rows),
    }
}
