//! Queries the driver's version and its GPUs. Nothing here creates a CUDA context.

use std::fmt;

use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::driver::{DriverError, result};

use super::Target;
use crate::DeviceError;

/// The driver that understands this PTX: CUDA 13.0.
const MIN_DRIVER: i32 = 13_000;

/// A GPU that at least one set of kernels can run on.
pub(super) struct Card {
    name: String,
    capability: (i32, i32),
}

impl Card {
    /// A visible GPU, or why it cannot be used.
    pub(super) fn find(ordinal: usize) -> Result<Self, DeviceError> {
        let refuse = |why: String| Err(DeviceError::Unsupported(why));
        if !has_driver() {
            return refuse("no NVIDIA driver (libcuda.so) was found".into());
        }
        // Asked first, since an old driver lacks functions that come later, and calling one would panic.
        let mut version = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
        if version < MIN_DRIVER {
            let major = version / 1000;
            let minor = version % 1000 / 10;
            return refuse(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but 13.0 is needed (driver 580 or later)"
            ));
        }

        let device = device_at(ordinal).map_err(no_gpu)?;
        // SAFETY: the driver has just given this device.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let name = result::device::get_name(device)?;
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 8 {
            return refuse(format!(
                "the {name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
            ));
        }
        Ok(Self { name, capability: (major, minor) })
    }

    /// The kernels that it can run, best first.
    pub(super) fn targets(&self) -> Vec<Target> {
        if self.capability == (9, 0) { vec![Target::Hopper, Target::Ampere] } else { vec![Target::Ampere] }
    }

    /// The kernels that are wanted, or the best if none are.
    pub(super) fn choose(&self, wanted: Option<Target>) -> Result<Target, DeviceError> {
        let chosen = self.targets().into_iter().find(|&target| wanted.is_none_or(|wanted| wanted == target));
        chosen.ok_or_else(|| {
            let Self { name, capability: (major, minor) } = self;
            let why = format!("Hopper's kernels need compute capability 9.0, and the {name} has {major}.{minor}");
            DeviceError::Unsupported(why)
        })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, capability: (major, minor) } = self;
        write!(formatter, "{name}, sm_{major}{minor}")
    }
}

pub(super) fn no_gpu(error: DriverError) -> DeviceError {
    DeviceError::Unsupported(format!("the NVIDIA driver opens no GPU: {error:?}"))
}

/// Whether the driver reports any GPU. This uses only calls that every driver version has.
pub(crate) fn shows_gpu() -> bool {
    has_driver() && device_at(0).is_ok()
}

/// How many GPUs are visible, if the first can be used.
pub(crate) fn count_gpus() -> Result<usize, DeviceError> {
    Card::find(0)?;
    Ok(result::device::get_count()? as usize)
}

/// An address in the driver's code, if there is a driver.
pub(crate) fn driver_address() -> Option<usize> {
    if !has_driver() {
        return None;
    }
    // SAFETY: the library is there, and the function is never called.
    let function = unsafe { sys::culib().get::<unsafe extern "C" fn()>(b"cuInit") }.ok()?;
    Some(*function as usize)
}

/// Whether the driver's library can be loaded. If not, any other call would panic.
fn has_driver() -> bool {
    // SAFETY: it only tries to load the driver's library.
    unsafe { sys::is_culib_present() }
}

fn device_at(ordinal: usize) -> Result<sys::CUdevice, DriverError> {
    result::init()?;
    result::device::get(ordinal as i32)
}
