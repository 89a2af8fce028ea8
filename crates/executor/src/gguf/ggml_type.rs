//! The types that a tensor may have, and their sizes.

/// A tensor's type. Values are stored in blocks, and a row is a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GgmlType {
    /// The number that stands for it in a file.
    pub id: u32,
    /// llama.cpp's name for it, in upper case.
    pub name: &'static str,
    /// How many values a block holds.
    pub block_values: usize,
    /// How many bytes a block takes.
    pub block_bytes: usize,
}

/// Types that ggml once had. llama.cpp refuses them too.
const REMOVED: [(u32, &str); 8] = [
    (4, "Q4_2"),
    (5, "Q4_3"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (36, "IQ4_NL_4_4"),
    (37, "IQ4_NL_4_8"),
    (38, "IQ4_NL_8_8"),
];

impl GgmlType {
    /// Every type of ggml, including those that Hilt cannot compute with, so that any file's sizes can be checked.
    pub const ALL: [Self; 36] = [
        Self::new(0, "F32", 1, 4),
        Self::new(1, "F16", 1, 2),
        Self::new(2, "Q4_0", 32, 18),
        Self::new(3, "Q4_1", 32, 20),
        Self::new(6, "Q5_0", 32, 22),
        Self::new(7, "Q5_1", 32, 24),
        Self::new(8, "Q8_0", 32, 34),
        Self::new(9, "Q8_1", 32, 36),
        Self::new(10, "Q2_K", 256, 84),
        Self::new(11, "Q3_K", 256, 110),
        Self::new(12, "Q4_K", 256, 144),
        Self::new(13, "Q5_K", 256, 176),
        Self::new(14, "Q6_K", 256, 210),
        Self::new(15, "Q8_K", 256, 292),
        Self::new(16, "IQ2_XXS", 256, 66),
        Self::new(17, "IQ2_XS", 256, 74),
        Self::new(18, "IQ3_XXS", 256, 98),
        Self::new(19, "IQ1_S", 256, 50),
        Self::new(20, "IQ4_NL", 32, 18),
        Self::new(21, "IQ3_S", 256, 110),
        Self::new(22, "IQ2_S", 256, 82),
        Self::new(23, "IQ4_XS", 256, 136),
        Self::new(24, "I8", 1, 1),
        Self::new(25, "I16", 1, 2),
        Self::new(26, "I32", 1, 4),
        Self::new(27, "I64", 1, 8),
        Self::new(28, "F64", 1, 8),
        Self::new(29, "IQ1_M", 256, 56),
        Self::new(30, "BF16", 1, 2),
        Self::new(34, "TQ1_0", 256, 54),
        Self::new(35, "TQ2_0", 256, 66),
        Self::new(39, "MXFP4", 32, 17),
        Self::new(40, "NVFP4", 64, 36),
        Self::new(41, "Q1_0", 128, 18),
        Self::new(42, "Q2_0", 64, 18),
        Self::new(43, "F8_E4M3", 1, 1),
    ];

    const fn new(id: u32, name: &'static str, block_values: usize, block_bytes: usize) -> Self {
        Self { id, name, block_values, block_bytes }
    }

    pub(super) fn from_id(id: u32) -> Result<Self, String> {
        if let Some(found) = Self::ALL.into_iter().find(|each| each.id == id) {
            return Ok(found);
        }
        Err(match REMOVED.iter().find(|(removed, _)| *removed == id) {
            Some((_, name)) => format!("its type, {name}, is no longer part of GGUF; choose another quantization"),
            None => format!("its type has the unknown id {id}; choose another quantization"),
        })
    }

    /// The bytes that a tensor of this type takes. `shape` is outermost first.
    pub(super) fn tensor_bytes(self, shape: &[usize]) -> Result<usize, String> {
        let Self { name, block_values, block_bytes, .. } = self;
        let row_values = shape.last().copied().unwrap_or(1);
        if !row_values.is_multiple_of(block_values) {
            return Err(format!("its rows have {row_values} values, but {name} needs whole blocks of {block_values}"));
        }
        let too_large = || format!("its shape {shape:?} is too large");
        // An empty dimension must not hide an overflow, since callers multiply some of the others.
        let values = shape.iter().try_fold(1_usize, |values, &size| values.checked_mul(size.max(1)));
        let blocks = values.ok_or_else(too_large)? / block_values;
        let bytes = blocks.checked_mul(block_bytes).ok_or_else(too_large)?;
        Ok(if shape.contains(&0) { 0 } else { bytes })
    }
}
