//! The launches of a recurrent layer's convolution and of its recurrence.

use bytemuck::Zeroable;

use super::driver::{Array, Grid, Ptr};
use super::states::States;
use super::{Buffer, Convolve, Cuda, FEW_TAPS, MANY_TAPS, RECURRENCE_COLUMNS, ROW_THREADS, Recur};
use crate::recurrent::L2_NORM_EPS;
use crate::{Convolution, ConvolutionKind, MAX_CONVOLUTION_TAPS, Recurrence, RecurrentHeads, StateLayout, UpdateRule};

/// The longest key of the smaller kernels for recurrences, and of the larger.
const KEY_DIMS: [usize; 2] = [128, 256];
const _: () = assert!(KEY_DIMS[1] == RecurrentHeads::MAX_KEY_DIM && MANY_TAPS as usize == MAX_CONVOLUTION_TAPS);

impl Cuda {
    pub(super) fn run_convolution(
        &mut self,
        x: &Buffer,
        convolution: &Convolution<Array<f32>>,
        states: &States,
        out: &Buffer,
    ) {
        let Convolution { ref weight, ref bias, channels, taps, first_column, kind, state_offset } = *convolution;
        convolution.assert_fits(x.width, out.width, states.layout);
        assert!(weight.len() >= taps * channels && bias.len() >= channels);
        self.assert_rows(&[x, out]);
        let (tasks, task_count) = self.state_plan(states).tiles;
        let gate_columns = match kind {
            ConvolutionKind::Silu => None,
            ConvolutionKind::Gated { input_gate, output_gate } => Some([input_gate, output_gate]),
        };
        let [input_gate, output_gate] = gate_columns.map_or([Ptr::NULL; 2], |gates| gates.map(|first| x.column(first)));
        let parameters = Convolve {
            states: states.view(state_offset),
            tasks,
            x: x.column(first_column),
            input_gate,
            output_gate,
            weight: weight.ptr,
            bias: bias.ptr,
            out: out.data.ptr,
            x_stride: x.stride() as u32,
            out_stride: out.stride() as u32,
            state_stride: channels.next_multiple_of(StateLayout::GRANULE) as u32,
            channels: channels as u32,
            taps: taps as u32,
            unused: 0,
        };

        let mut columns = gate_columns.into_iter().flatten().chain([first_column, channels]);
        let takes_fours = taps <= FEW_TAPS as usize && columns.all(|column| column.is_multiple_of(4));
        let (kernel, threads) = if takes_fours { ("convolve_4", channels / 4) } else { ("convolve_1", channels) };
        self.launch(kernel, Grid([task_count, threads.div_ceil(ROW_THREADS as usize), 1], ROW_THREADS, 0), parameters);
    }

    pub(super) fn run_recurrence(
        &mut self,
        qkv: &Buffer,
        gates: &Buffer,
        recurrence: &Recurrence<Array<f32>>,
        states: &States,
        out: &Buffer,
    ) {
        let heads = recurrence.heads;
        recurrence.assert_fits([qkv.width, gates.width, out.width], states.layout);
        self.assert_rows(&[qkv, gates, out]);
        let for_each_head = |vector: &Array<f32>| {
            assert!(vector.len() >= heads.value, "a recurrence needs a constant for each value head");
            vector.ptr
        };
        let (tasks, task_count) = self.state_plan(states).sequences;
        let [queries, keys, values] = recurrence.columns().map(|columns| qkv.column(columns.start));
        let mut parameters = Recur {
            states: states.view(recurrence.state_offset),
            tasks,
            queries,
            keys,
            values,
            time_steps: gates.column(recurrence.time_step_column),
            decay_rate: for_each_head(&recurrence.decay_rate),
            time_step_bias: for_each_head(&recurrence.time_step_bias),
            out: out.data.ptr,
            qkv_stride: qkv.stride() as u32,
            gates_stride: gates.stride() as u32,
            out_stride: out.stride() as u32,
            key_heads: heads.key as u32,
            key_dim: heads.key_dim as u32,
            value_dim: heads.value_dim as u32,
            is_tiled: heads.is_tiled.into(),
            l2_norm_eps: L2_NORM_EPS,
            ..Zeroable::zeroed()
        };
        let [small, large] = match &recurrence.rule {
            UpdateRule::Delta { beta_column } => {
                parameters.betas = gates.column(*beta_column);
                ["delta_rule_128", "delta_rule_256"]
            }
            UpdateRule::Mamba2 { skip, time_step_limit } => {
                parameters.skip = for_each_head(skip);
                [parameters.least_time_step, parameters.most_time_step] = *time_step_limit;
                ["mamba2_128", "mamba2_256"]
            }
        };
        let kernel = if heads.key_dim <= KEY_DIMS[0] { small } else { large };
        let blocks = [heads.value_dim.div_ceil(RECURRENCE_COLUMNS as usize), heads.value, task_count];
        self.launch(kernel, Grid(blocks, ROW_THREADS, 0), parameters);
    }
}
