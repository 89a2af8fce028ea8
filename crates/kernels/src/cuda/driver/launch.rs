//! Launches as plain values, which can be compared, issued, or captured in a graph.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use half::bf16;

use super::{Collective, Communicator, Gpu, Ptr};
use crate::DeviceError;

/// A kernel's blocks, threads in a block, and bytes of dynamic shared memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Grid(pub(crate) [usize; 3], pub(crate) u32, pub(crate) u32);

#[derive(Clone, PartialEq)]
pub(crate) struct Launch {
    work: Work,
    /// The kernel's parameter struct, in a buffer with room for the largest one.
    parameters: [u64; 32],
    /// The tensor map, for a kernel that takes one as its second parameter.
    map: Option<TensorMap>,
    pub(crate) output: Option<Output>,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Kernel(&'static str, Grid),
    Collective(Collective),
}

/// Describes the output of a kernel that can also write it in FP8. A launch can be patched to do so until its step is
/// sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Output {
    pub(crate) buffer: Ptr<bf16>,
    /// The offset of the `Fp8Rows` in the kernel's parameters.
    pub(crate) quantized_at: usize,
    /// The offset of the bf16 output pointer in the parameters, if the kernel can skip that output.
    pub(crate) buffer_at: Option<usize>,
    /// Whether the kernel gives a row one scale.
    pub(crate) has_row_scales: bool,
}

/// Rows of bf16 or FP8, which TMA copies in boxes that are 128 bytes wide, and swizzles for `wgmma`. Rows past the end read as zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TensorMap {
    address: u64,
    rows: usize,
    stride: usize,
    box_rows: usize,
    element_bytes: usize,
}

pub(crate) struct Graph {
    graph: CudaGraph,
    /// Keeps the communicator alive: NCCL cannot destroy one while a graph contains any of its collectives.
    _communicator: Option<Arc<Communicator>>,
}

// SAFETY: the driver forbids only the use of a graph from two threads at once, and this is not `Sync`.
unsafe impl Send for Graph {}

impl Launch {
    /// `parameters` must be the struct that the kernel takes.
    pub(crate) fn new<P: Pod>(kernel: &'static str, grid: Grid, parameters: P) -> Self {
        let mut words = [0; 32];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<P>()].copy_from_slice(bytemuck::bytes_of(&parameters));
        Self { work: Work::Kernel(kernel, grid), parameters: words, map: None, output: None }
    }

    pub(crate) fn of_collective(collective: Collective) -> Self {
        Self { work: Work::Collective(collective), parameters: [0; 32], map: None, output: None }
    }

    pub(crate) fn with_tensor_map<T>(self, x: Ptr<T>, [rows, stride]: [usize; 2], box_rows: usize) -> Self {
        Self { map: Some(TensorMap { address: x.0, rows, stride, box_rows, element_bytes: size_of::<T>() }), ..self }
    }

    pub(crate) fn with_output(self, output: Option<Output>) -> Self {
        Self { output, ..self }
    }

    /// Replaces the parameter at this offset.
    pub(crate) fn set<T: Pod>(&mut self, offset: usize, value: T) {
        bytemuck::bytes_of_mut(&mut self.parameters)[offset..][..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&value));
    }

    pub(crate) fn get<T: Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&self.parameters)[offset..][..size_of::<T>()])
    }
}

impl TensorMap {
    fn encode(self) -> Result<sys::CUtensorMap, DeviceError> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        let sizes = [self.stride as u64, self.rows as u64];
        let strides = [(self.stride * self.element_bytes) as u64];
        let data_type = match self.element_bytes {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        };
        // SAFETY: the arrays are as long as a rank of 2 requires, and the device's address is only recorded.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut map,
                data_type,
                2,
                self.address as *mut c_void,
                sizes.as_ptr(),
                strides.as_ptr(),
                [128 / self.element_bytes as u32, self.box_rows as u32].as_ptr(),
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
        // On Hopper each kernel may start before the previous one has ended: see `wait_for_earlier_kernels`. The first
        // kernel may not, so that the tables have arrived for all of them. Nor may a kernel that follows a collective,
        // since NCCL may run that in any way.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let mut follows_kernel = false;
        for Launch { work, parameters, map, .. } in launches {
            let (kernel, Grid(blocks, threads, shared_bytes)) = match work {
                Work::Kernel(_, grid) if grid.0.contains(&0) => continue,
                Work::Kernel(kernel, grid) => (kernel, grid),
                Work::Collective(collective) => {
                    let communicator = self.communicator.as_ref().expect("only a connected GPU has collectives");
                    communicator.enqueue(*collective, self.stream.cu_stream())?;
                    follows_kernel = false;
                    continue;
                }
            };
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
                numAttrs: (self.early_launch && follows_kernel).into(),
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
            follows_kernel = true;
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
        let graph = graph?.ok_or_else(|| DeviceError::Fault("the driver captured no graph".into()))?;
        Ok(Graph { graph, _communicator: self.communicator.clone() })
    }
}

impl Graph {
    pub(crate) fn replay(&self) -> Result<(), DeviceError> {
        Ok(self.graph.launch()?)
    }
}
