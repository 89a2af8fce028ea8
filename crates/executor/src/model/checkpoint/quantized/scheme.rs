//! The facts from a checkpoint's quantization config that cannot be inferred from its tensors.

use std::fmt;

use hilt_kernels::MIN_SPAN;

/// A config can treat layers differently, so it may allow several sizes.
#[derive(Debug)]
pub(crate) struct Scheme {
    pub(in crate::model::checkpoint) method: Method,
    /// The widths that packed integers may have.
    pub(super) bits: Vec<usize>,
    /// The numbers of inputs that may share a scale, other than a whole row.
    pub(super) group_sizes: Vec<usize>,
    /// The numbers of rows that may share a scale, other than one and all.
    pub(super) block_rows: Vec<usize>,
    /// Whether every quantized module must say which group each input is in.
    pub(super) needs_group_index: bool,
    /// Whether every quantized module must have zero points, in a format where they are optional.
    pub(super) needs_zero_points: bool,
    /// The factor that converts the checkpoint's key and value scales to scales for an FP8 cache.
    pub(crate) kv_scale_factor: f32,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::model::checkpoint) enum Method {
    Fp8,
    ModelOpt,
    CompressedTensors,
    Awq,
    Gptq { zeros_are_one_less: bool },
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8 => "fp8",
            Self::ModelOpt => "modelopt",
            Self::CompressedTensors => "compressed-tensors",
            Self::Awq => "awq",
            Self::Gptq { .. } => "gptq",
        })
    }
}

/// Each error continues a sentence that starts with the name of the method.
impl Scheme {
    pub(super) fn new(method: Method) -> Self {
        Self {
            method,
            bits: Vec::new(),
            group_sizes: Vec::new(),
            block_rows: Vec::new(),
            needs_group_index: false,
            needs_zero_points: false,
            kv_scale_factor: 1.0,
        }
    }

    /// About how many bits a weight takes, with its share of the scales. Of several widths, the widest counts.
    pub(in crate::model::checkpoint) fn bits_per_weight(&self) -> f64 {
        let smallest_group = self.group_sizes.iter().min().copied();
        let bits = match (self.bits.iter().max(), smallest_group) {
            (Some(&bits), _) => bits,
            // Of the formats of floats, only those of four bits have groups this small.
            (None, Some(..=32)) => 4,
            (None, _) => 8,
        };
        bits as f64 + smallest_group.map_or(0.0, |size| 16.0 / size as f64)
    }

    pub(super) fn allow_bits(&mut self, bits: usize, supported: &[usize]) -> Result<(), String> {
        if !supported.contains(&bits) {
            return Err(format!("is not supported with {bits} bits; supported: {supported:?}"));
        }
        self.bits.push(bits);
        Ok(())
    }

    /// -1 stands for a whole row.
    pub(super) fn allow_group_size(&mut self, size: Option<i64>) -> Result<(), String> {
        let Some(size) = size.filter(|&size| size != -1) else { return Ok(()) };
        match usize::try_from(size) {
            Ok(size @ 1..) if size.is_multiple_of(MIN_SPAN) => self.group_sizes.push(size),
            _ => return Err(format!("is not supported with groups of {size}; they must be a multiple of {MIN_SPAN}")),
        }
        Ok(())
    }

    pub(super) fn allow_block(&mut self, block: Option<[u32; 2]>) -> Result<(), String> {
        let Some([rows, inputs]) = block else { return Ok(()) };
        if rows == 0 {
            return Err("is not supported with blocks of 0 rows".into());
        }
        self.block_rows.push(rows as usize);
        self.allow_group_size(Some(inputs.into()))
    }
}
