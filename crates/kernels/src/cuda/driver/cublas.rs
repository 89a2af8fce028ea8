//! cuBLAS, as a yardstick for the GEMMs. Serving never loads it.

use std::sync::Arc;

use cudarc::cublas::{CudaBlas, result, sys};
use half::bf16;

use super::{Gpu, Ptr};
use crate::DeviceError;

pub(crate) struct Cublas(CudaBlas);

impl Cublas {
    /// `None` if the library is not there, or does not start.
    pub(crate) fn open(gpu: &Gpu) -> Option<Self> {
        // SAFETY: it only tries to load the library. Without one, any other call would panic.
        unsafe { sys::is_culib_present() }.then(|| CudaBlas::new(Arc::clone(&gpu.stream)).ok()).flatten().map(Self)
    }

    /// Queues `out = x·Wᵀ` with sums in f32. All three are row-major.
    pub(crate) fn gemm(&self, [x, weights, out]: [Ptr<bf16>; 3], sizes: [usize; 3]) -> Result<(), DeviceError> {
        let [rows, outputs, inputs] = sizes.map(|size| size as i32);
        let kind = sys::cudaDataType::CUDA_R_16BF;
        // SAFETY: the two factors are read during the call, and the other pointers are the device's.
        unsafe {
            result::gemm_ex(
                *self.0.handle(),
                sys::cublasOperation_t::CUBLAS_OP_T,
                sys::cublasOperation_t::CUBLAS_OP_N,
                outputs,
                rows,
                inputs,
                std::ptr::from_ref(&1.0_f32).cast(),
                weights.0 as _,
                kind,
                inputs,
                x.0 as _,
                kind,
                inputs,
                std::ptr::from_ref(&0.0_f32).cast(),
                out.0 as _,
                kind,
                outputs,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .map_err(|error| DeviceError::Fault(format!("cuBLAS: {error:?}")))
    }
}
