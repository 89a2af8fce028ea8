//! The GPU, its memory and its kernels, through the CUDA driver. Only this module touches `cudarc`.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
    result,
};
use cudarc::nvrtc::Ptx;

use crate::DeviceError;

macro_rules! modules {
    ($($name:literal),*) => { [$(($name, include_str!(concat!(env!("OUT_DIR"), "/", $name, ".ptx")))),*] };
}

/// The PTX of each kernel module, by name. The driver compiles it for the card, and caches the result.
pub const PTX: [(&str, &str); 6] = modules!("attention", "experts", "gemm", "mxfp4", "pick", "rows");
/// The driver that understands this PTX: CUDA 13.0.
const MIN_DRIVER: i32 = 13_000;
/// The most dynamic shared memory that a GEMM asks for.
const MAX_SHARED_BYTES: i32 = 64 << 10;

/// An address on the device.
#[repr(transparent)]
pub(super) struct Ptr<T>(u64, PhantomData<T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Ptr<T> {}
// SAFETY: it is a `u64`.
unsafe impl<T> Zeroable for Ptr<T> {}
// SAFETY: it is a `u64`.
unsafe impl<T: 'static> Pod for Ptr<T> {}

impl<T> Ptr<T> {
    pub(super) const NULL: Self = Self(0, PhantomData);

    pub(super) fn add(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64, PhantomData)
    }

    pub(super) fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }
}

/// Device memory that is freed when dropped.
pub struct Array<T> {
    bytes: CudaSlice<u8>,
    pub(super) ptr: Ptr<T>,
}

impl<T: Pod> Array<T> {
    pub(super) fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Queues a copy, which has read `values` by the time that this returns.
    pub(super) fn write(&mut self, first: usize, values: &[T]) -> Result<(), DeviceError> {
        let (stream, start, bytes) =
            (Arc::clone(self.bytes.stream()), first * size_of::<T>(), bytemuck::cast_slice::<T, u8>(values));
        Ok(stream.memcpy_htod(bytes, &mut self.bytes.slice_mut(start..start + bytes.len()))?)
    }

    /// Waits for all queued work.
    pub(super) fn read(&self, first: usize, len: usize) -> Result<Vec<T>, DeviceError> {
        let (mut values, stream) = (vec![T::zeroed(); len], self.bytes.stream());
        if len > 0 {
            let view = self.bytes.slice(first * size_of::<T>()..(first + len) * size_of::<T>());
            stream.memcpy_dtoh(&view, bytemuck::cast_slice_mut::<T, u8>(&mut values))?;
        }
        stream.synchronize()?;
        Ok(values)
    }
}

/// A kernel's blocks, threads in a block, and bytes of dynamic shared memory.
#[derive(Clone, Copy)]
pub(super) struct Grid(pub(super) [usize; 3], pub(super) u32, pub(super) u32);

#[repr(transparent)]
struct Argument<P>(P);
// SAFETY: `Pod` is plain bytes.
unsafe impl<P: Pod> DeviceRepr for Argument<P> {}

pub(super) struct Gpu {
    stream: Arc<CudaStream>,
    kernels: HashMap<&'static str, CudaFunction>,
    pub(super) name: String,
    pub(super) multiprocessors: usize,
}

impl Gpu {
    /// Opens the first visible GPU, and loads the kernels.
    pub(super) fn open() -> Result<Self, DeviceError> {
        let refuse = |why: String| Err(DeviceError::Unsupported(why));
        // SAFETY: it only tries to load the driver's library. Without one, any other call would panic.
        if !unsafe { sys::is_culib_present() } {
            return refuse("no NVIDIA driver (libcuda.so) was found".into());
        }
        // Asked first, since an old driver lacks functions that come later, and that too would panic.
        let mut version = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
        if version < MIN_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return refuse(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but 13.0 is needed (driver 580 or later)"
            ));
        }
        let context = match CudaContext::new(0) {
            Ok(context) => context,
            Err(error) => return refuse(format!("the NVIDIA driver opens no GPU: {error:?}")),
        };
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        if major < 8 {
            return refuse(format!(
                "the {name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
            ));
        }
        // SAFETY: all work goes on one stream, so no events are needed to order it.
        unsafe { context.disable_event_tracking() };

        let mut kernels = HashMap::new();
        for (module_name, ptx) in PTX {
            let module = context.load_module(Ptx::from_src(ptx))?;
            for name in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split('(').next()) {
                let kernel = module.load_function(name)?;
                if module_name == "gemm" {
                    kernel.set_attribute(
                        CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                        MAX_SHARED_BYTES,
                    )?;
                }
                kernels.insert(name, kernel);
            }
        }
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        Ok(Self {
            stream: context.default_stream(),
            kernels,
            name: format!("{name}, sm_{major}{minor}"),
            multiprocessors,
        })
    }

    /// The bytes that are free, and all of them.
    pub(super) fn memory(&self) -> Result<(usize, usize), DeviceError> {
        self.stream.synchronize()?;
        Ok(result::mem_get_info()?)
    }

    /// Memory that holds anything at all, NaN included.
    pub(super) fn alloc<T: Pod>(&self, len: usize) -> Result<Array<T>, DeviceError> {
        let size = len.max(1).saturating_mul(size_of::<T>());
        // SAFETY: any bytes are a value of `u8`.
        let bytes = unsafe { self.stream.alloc::<u8>(size) }.map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                DeviceError::OutOfDeviceMemory { wanted: size, free: self.memory().unwrap_or_default().0 }
            }
            _ => error.into(),
        })?;
        let ptr = Ptr(bytes.device_ptr(&self.stream).0, PhantomData);
        Ok(Array { bytes, ptr })
    }

    pub(super) fn zeros<T: Pod>(&self, len: usize) -> Result<Array<T>, DeviceError> {
        let mut array = self.alloc(len)?;
        self.stream.memset_zeros(&mut array.bytes)?;
        Ok(array)
    }

    pub(super) fn upload<T: Pod>(&self, values: &[T]) -> Result<Array<T>, DeviceError> {
        let mut array = self.alloc(values.len())?;
        array.write(0, values).map(|()| array)
    }

    /// Queues a kernel, unless its grid is empty. `parameters` must be the struct that it takes.
    pub(super) fn launch<P: Pod>(
        &self,
        kernel: &str,
        Grid(blocks, threads, shared_mem_bytes): Grid,
        parameters: P,
    ) -> Result<(), DeviceError> {
        if blocks.contains(&0) {
            return Ok(());
        }
        let config = LaunchConfig {
            grid_dim: blocks.map(|count| count as u32).into(),
            block_dim: (threads, 1, 1),
            shared_mem_bytes,
        };
        // SAFETY: a kernel touches only device memory, so a wrong argument is a device fault and cannot harm the host.
        unsafe { self.stream.launch_builder(&self.kernels[kernel]).arg(&Argument(parameters)).launch(config) }?;
        Ok(())
    }
}

impl From<DriverError> for DeviceError {
    fn from(error: DriverError) -> Self {
        Self::Fault(format!("{error:?}"))
    }
}

/// Tables that are gathered on the host and go up in one copy.
pub(super) struct Staging {
    host: Vec<u8>,
    device: Array<u8>,
}

impl Staging {
    pub(super) fn new(gpu: &Gpu, bytes: usize) -> Result<Self, DeviceError> {
        Ok(Self { host: Vec::new(), device: gpu.alloc(bytes)? })
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.host.len() + bytes <= self.device.len()
    }

    /// Gives where the values will be once they are sent. That takes up to 7 bytes more than they have.
    pub(super) fn push<T: Pod>(&mut self, values: &[T]) -> Ptr<T> {
        self.host.resize(self.host.len().next_multiple_of(8), 0);
        let ptr = self.device.ptr.add(self.host.len()).cast();
        self.host.extend(bytemuck::cast_slice::<T, u8>(values));
        ptr
    }

    /// The copy is queued behind the kernels that read what was sent before.
    pub(super) fn send(&mut self) -> Result<(), DeviceError> {
        let sent = self.device.write(0, &self.host);
        self.host.clear();
        sent
    }
}
