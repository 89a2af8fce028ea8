//! Launches as plain values, which can be compared, issued, or captured in a graph.

use std::ffi::c_void;

use bytemuck::Pod;
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use half::bf16;

use super::{Gpu, Ptr};
use crate::DeviceError;
use crate::cuda::ALIGN;

/// A kernel's blocks, threads in a block, and bytes of dynamic shared memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Grid(pub(crate) [usize; 3], pub(crate) u32, pub(crate) u32);

#[derive(Clone, PartialEq)]
pub(crate) struct Launch {
    kernel: &'static str,
    grid: Grid,
    /// With room for the largest struct.
    parameters: [u64; 20],
    /// The second parameter, if it has one.
    map: Option<TensorMap>,
}

/// Rows of bf16, which TMA copies in boxes of `ALIGN` inputs and swizzles for `wgmma`. Rows past the end read as zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TensorMap {
    address: u64,
    rows: usize,
    stride: usize,
    box_rows: usize,
}

pub(crate) struct Graph(CudaGraph);

// SAFETY: the driver forbids only the use of a graph from two threads at once, and this is not `Sync`.
unsafe impl Send for Graph {}

impl Launch {
    /// `parameters` must be the struct that the kernel takes.
    pub(crate) fn new<P: Pod>(kernel: &'static str, grid: Grid, parameters: P) -> Self {
        let mut words = [0; 20];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<P>()].copy_from_slice(bytemuck::bytes_of(&parameters));
        Self { kernel, grid, parameters: words, map: None }
    }

    pub(crate) fn with_tensor_map(self, x: Ptr<bf16>, [rows, stride]: [usize; 2], box_rows: usize) -> Self {
        Self { map: Some(TensorMap { address: x.0, rows, stride, box_rows }), ..self }
    }
}

impl TensorMap {
    fn encode(self) -> Result<sys::CUtensorMap, DeviceError> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        let sizes = [self.stride as u64, self.rows as u64];
        let strides = [(self.stride * size_of::<bf16>()) as u64];
        // SAFETY: the arrays are as long as a rank of 2 requires, and the device's address is only recorded.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                2,
                self.address as *mut c_void,
                sizes.as_ptr(),
                strides.as_ptr(),
                [ALIGN, self.box_rows as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(map)
    }
}

impl Gpu {
    /// Queues the kernels, but for those whose grid is empty.
    pub(crate) fn issue(&self, launches: &[Launch]) -> Result<(), DeviceError> {
        self.stream.context().bind_to_thread()?;
        // On Hopper each may start before the last has ended: see `wait_for_earlier_kernels`. The first may not, so that
        // the tables are there for all of them.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let launches = launches.iter().filter(|launch| !launch.grid.0.contains(&0));
        for (index, Launch { kernel, grid: Grid(blocks, threads, shared_bytes), parameters, map }) in
            launches.enumerate()
        {
            let config = sys::CUlaunchConfig {
                gridDimX: blocks[0] as u32,
                gridDimY: blocks[1] as u32,
                gridDimZ: blocks[2] as u32,
                blockDimX: *threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: *shared_bytes,
                hStream: self.stream.cu_stream(),
                attrs: &raw mut overlap,
                numAttrs: (self.early_launch && index > 0).into(),
            };
            let mut map = map.map(TensorMap::encode).transpose()?;
            let mut pointers = [
                parameters.as_ptr().cast_mut().cast::<c_void>(),
                map.as_mut().map_or(std::ptr::null_mut(), |map| std::ptr::from_mut(map).cast()),
            ];
            let function = self.kernels[kernel].cu_function();
            // SAFETY: the driver only copies the parameters. A kernel touches only device memory, so a wrong one is a
            // device fault and cannot harm the host.
            unsafe { sys::cuLaunchKernelEx(&raw const config, function, pointers.as_mut_ptr(), std::ptr::null_mut()) }
                .result()?;
        }
        Ok(())
    }

    /// Makes a graph of the kernels, and runs none.
    pub(crate) fn capture(&self, launches: &[Launch]) -> Result<Graph, DeviceError> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        // The capture must end whatever happens.
        let issued = self.issue(launches);
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        issued?;
        graph?.map(Graph).ok_or_else(|| DeviceError::Fault("the driver captured no graph".into()))
    }
}

impl Graph {
    pub(crate) fn replay(&self) -> Result<(), DeviceError> {
        Ok(self.0.launch()?)
    }
}
