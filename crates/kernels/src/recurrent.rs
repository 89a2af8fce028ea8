//! The parts of recurrent layers: Gated DeltaNet, Mamba-2 and short convolutions. `V` is a device's vector.

use std::ops::Range;

use crate::StateLayout;

/// A causal convolution over positions, of each channel by itself.
///
/// Its state is the last `taps - 1` inputs of each channel.
pub struct Convolution<V> {
    /// `[taps][channels]`. The last tap multiplies a token's own input.
    pub weight: V,
    /// One for each channel.
    pub bias: V,
    /// Its inputs are this many neighbouring columns, and it has as many outputs.
    pub channels: usize,
    /// From 1 to [`MAX_CONVOLUTION_TAPS`].
    pub taps: usize,
    /// The column of its first input.
    pub first_column: usize,
    /// What comes before and after it.
    pub kind: ConvolutionKind,
    /// Where in a slot its state begins.
    pub state_offset: usize,
}

/// The most positions that a [`Convolution`] may reach over.
pub const MAX_CONVOLUTION_TAPS: usize = 8;

/// What a [`Convolution`] is fused with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvolutionKind {
    /// `silu(convolution(x))`.
    Silu,
    /// `output_gate * convolution(input_gate * x)`, as in LFM2. The gates are in the same buffer as `x`.
    Gated {
        /// The first column of the input gate.
        input_gate: usize,
        /// The first column of the output gate.
        output_gate: usize,
    },
}

/// How many elements of a slot a convolution's state takes.
pub fn convolution_state_len(channels: usize, taps: usize) -> usize {
    (taps - 1) * channels.next_multiple_of(StateLayout::GRANULE)
}

impl<V> Convolution<V> {
    /// Panics unless it fits buffers of these widths, and a pool of this layout.
    pub(crate) fn assert_fits(&self, input_width: usize, output_width: usize, layout: StateLayout) {
        let last_input = match self.kind {
            ConvolutionKind::Silu => self.first_column,
            ConvolutionKind::Gated { input_gate, output_gate } => self.first_column.max(input_gate).max(output_gate),
        };
        assert!(last_input + self.channels <= input_width && self.channels == output_width);
        assert!((1..=MAX_CONVOLUTION_TAPS).contains(&self.taps));
        layout.assert_holds(self.state_offset, convolution_state_len(self.channels, self.taps));
    }
}

/// The heads of a [`Recurrence`].
///
/// Mamba-2 has other names for the same things: key heads are its groups, `key_dim` is its state size, and `x`, `B` and `C`
/// are values, keys and queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentHeads {
    /// Key heads, and as many query heads.
    pub key: usize,
    /// Value heads; a multiple of `key`. Each has a state.
    pub value: usize,
    /// Elements in a key or a query. At most [`Self::MAX_KEY_DIM`].
    pub key_dim: usize,
    /// Elements in a value.
    pub value_dim: usize,
    /// Whether value head `h` has key head `h % key`, as in GGUF files. Otherwise neighbouring value heads share a key head.
    pub is_tiled: bool,
}

impl RecurrentHeads {
    /// The longest key that every device takes.
    pub const MAX_KEY_DIM: usize = 256;

    /// The width of all the keys, and of all the queries.
    pub fn key_width(self) -> usize {
        self.key * self.key_dim
    }

    /// The width of all the values, and of the output.
    pub fn value_width(self) -> usize {
        self.value * self.value_dim
    }

    /// The width of a row of queries, keys and values.
    pub fn qkv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// How many elements of a slot these heads' states take. This includes room for a device to pad both dimensions of
    /// a state.
    pub fn state_len(self) -> usize {
        self.value * self.key_dim.next_multiple_of(2) * self.value_dim.next_multiple_of(StateLayout::GRANULE)
    }

    pub(crate) fn key_head_of(self, value_head: usize) -> usize {
        if self.is_tiled { value_head % self.key } else { value_head / (self.value / self.key) }
    }
}

/// Linear attention with a decay. Each value head has a state `S` of `[key_dim, value_dim]`, and each token does this:
///
/// ```text
/// dt     = softplus(its time step + time_step_bias)
/// S      = exp(-decay_rate * dt) * S
/// S      = S + key ⊗ update
/// output = Sᵀ·query
/// ```
///
/// The [`UpdateRule`] says what `update` is.
pub struct Recurrence<V> {
    /// Its shape.
    pub heads: RecurrentHeads,
    /// What a token adds to the state.
    pub rule: UpdateRule<V>,
    /// One for each value head. They are positive.
    pub decay_rate: V,
    /// One for each value head.
    pub time_step_bias: V,
    /// The column of the gates' buffer at which the value heads' time steps begin.
    pub time_step_column: usize,
    /// Where in a slot its state begins.
    pub state_offset: usize,
}

/// What a token adds to the state of a [`Recurrence`].
pub enum UpdateRule<V> {
    /// The gated delta rule: `update = sigmoid(beta) * (value - Sᵀ·key)`.
    ///
    /// A row is the queries, the keys, and then the values. Queries and keys are first scaled to a length of 1, and queries
    /// are then divided by `sqrt(key_dim)`.
    Delta {
        /// The column of the gates' buffer at which the value heads' betas begin.
        beta_column: usize,
    },
    /// Mamba-2: `update = dt * value`, and the output also gets `skip * value`.
    ///
    /// A row is the values, the keys, and then the queries.
    Mamba2 {
        /// One for each value head. Mamba calls it `D`.
        skip: V,
        /// The least and the most that `dt` may be.
        time_step_limit: [f32; 2],
    },
}

/// Added to the sum of the squares of a query or a key, before the delta rule divides by its root.
pub(crate) const L2_NORM_EPS: f32 = 1e-6;

impl<V> Recurrence<V> {
    /// The columns of the queries, of the keys and of the values.
    pub(crate) fn columns(&self) -> [Range<usize>; 3] {
        let keys = self.heads.key_width();
        let values = self.heads.value_width();
        match self.rule {
            UpdateRule::Delta { .. } => [0..keys, keys..2 * keys, 2 * keys..2 * keys + values],
            UpdateRule::Mamba2 { .. } => [values + keys..values + 2 * keys, values..values + keys, 0..values],
        }
    }

    /// Panics unless it fits buffers of these widths, and a pool of this layout.
    pub(crate) fn assert_fits(&self, [qkv, gates, out]: [usize; 3], layout: StateLayout) {
        let heads = self.heads;
        let last_gate = match self.rule {
            UpdateRule::Delta { beta_column } => self.time_step_column.max(beta_column),
            UpdateRule::Mamba2 { .. } => self.time_step_column,
        };
        assert!(qkv == heads.qkv_width() && last_gate + heads.value <= gates && out == heads.value_width());
        assert!(heads.value.is_multiple_of(heads.key) && (1..=RecurrentHeads::MAX_KEY_DIM).contains(&heads.key_dim));
        layout.assert_holds(self.state_offset, heads.state_len());
    }
}

/// An RMS norm of each run of `width` columns by itself, and a SiLU gate.
pub struct GatedNorm<V> {
    /// One for each column of the whole row.
    pub weight: V,
    /// The columns in a segment.
    pub width: usize,
    /// Added to the mean of the squares.
    pub eps: f32,
    /// The column of the gates' buffer at which the gates begin. There is one for each column of the row.
    pub first_gate: usize,
    /// Whether it is `norm(x * silu(gate))`, as in Mamba-2. Otherwise it is `norm(x) * silu(gate)`, as in DeltaNet.
    pub gates_first: bool,
}
