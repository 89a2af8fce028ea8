//! The error that every device reports.

/// Why a device could not do as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// An allocation failed.
    #[error("out of memory: could not allocate {} MiB", .0 >> 20)]
    OutOfMemory(usize),
    /// An allocation on an accelerator failed.
    #[error("out of GPU memory: {} MiB more are needed, and {} are free", wanted.div_ceil(1 << 20), free >> 20)]
    OutOfDeviceMemory {
        /// The bytes asked for.
        wanted: usize,
        /// The bytes that were free.
        free: usize,
    },
    /// The weights' source failed.
    #[error(transparent)]
    Read(#[from] std::io::Error),
    /// The device has no kernel for this shape, type or input.
    #[error("{0}")]
    Unsupported(String),
    /// The device broke, or was driven out of order.
    #[error("device fault: {0}")]
    Fault(String),
}

impl DeviceError {
    pub(crate) fn nothing_submitted() -> Self {
        Self::Fault("waited for a step that was never submitted".into())
    }

    /// Refuses an array with these dimensions if no memory could hold it. Below that bound, its size cannot overflow
    /// however a device pads it, which unchecked offsets into it rely on.
    pub(crate) fn check_extent(dimensions: &[usize]) -> Result<(), Self> {
        const MAX_ELEMENTS: u64 = 1 << 48;
        let elements = dimensions.iter().fold(1_u64, |product, &size| product.saturating_mul(size.max(1) as u64));
        if elements <= MAX_ELEMENTS {
            return Ok(());
        }
        Err(Self::OutOfMemory(usize::try_from(elements).unwrap_or(usize::MAX)))
    }

    pub(crate) fn check_block_size(expected: usize, bytes: &[u8]) -> Result<(), Self> {
        if bytes.len() == expected {
            return Ok(());
        }
        Err(Self::Unsupported(format!("a KV block here has {expected} bytes, not {}", bytes.len())))
    }
}
