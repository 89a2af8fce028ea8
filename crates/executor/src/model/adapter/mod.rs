//! LoRA adapters in PEFT's format.
//!
//! As a model loads, its layers list the modules that they could adapt, in [`AdapterTargets`]. An [`AdapterReader`] then reads any adapter's
//! folder into [`AdapterWeights`], which stay on the host. Those give each layer's update when the adapter gets a slot on the device.

mod config;
mod dora;
mod reader;
mod targets;
mod weights;

pub(crate) use self::reader::AdapterReader;
pub(crate) use self::targets::AdapterTargets;
pub(super) use self::targets::TargetModule;
pub(crate) use self::weights::AdapterWeights;
