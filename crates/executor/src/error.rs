//! The error of starting an engine.

use hilt_kernels::DeviceError;

use crate::files::LoadError;

/// Why an engine could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The model's files are at fault.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The device is at fault.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The settings are at fault.
    #[error("{0}")]
    Config(String),
}
