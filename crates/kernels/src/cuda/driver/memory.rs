//! Memory on the device, and the pinned host memory that it is copied through.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, result};

use super::Gpu;
use crate::DeviceError;

/// An address on the device.
#[repr(transparent)]
pub(crate) struct Ptr<T>(pub(super) u64, PhantomData<T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Ptr<T> {}
impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
// SAFETY: it is a `u64`.
unsafe impl<T> Zeroable for Ptr<T> {}
// SAFETY: it is a `u64`.
unsafe impl<T: 'static> Pod for Ptr<T> {}

impl<T> Ptr<T> {
    pub(crate) const NULL: Self = Self(0, PhantomData);

    pub(crate) fn add(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64, PhantomData)
    }

    /// Moves the address back by `count` elements. The result may be outside any allocation, as long as the kernel adds
    /// at least as much to it again.
    pub(crate) fn sub(self, count: usize) -> Self {
        Self(self.0.wrapping_sub((count * size_of::<T>()) as u64), PhantomData)
    }

    pub(crate) fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }
}

/// Device memory that is freed when dropped.
pub struct Array<T> {
    bytes: CudaSlice<u8>,
    pub(crate) ptr: Ptr<T>,
}

impl<T: Pod> Array<T> {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / size_of::<T>()
    }

    /// Queues a copy, which has read `values` by the time that this returns.
    pub(crate) fn write(&mut self, first: usize, values: &[T]) -> Result<(), DeviceError> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let stream = Arc::clone(self.bytes.stream());
        let start = first * size_of::<T>();
        Ok(stream.memcpy_htod(bytes, &mut self.bytes.slice_mut(start..start + bytes.len()))?)
    }

    /// Waits for all queued work.
    pub(crate) fn read(&self, first: usize, len: usize) -> Result<Vec<T>, DeviceError> {
        let (mut values, stream) = (vec![T::zeroed(); len], self.bytes.stream());
        if len > 0 {
            let view = self.bytes.slice(first * size_of::<T>()..(first + len) * size_of::<T>());
            stream.memcpy_dtoh(&view, bytemuck::cast_slice_mut::<T, u8>(&mut values))?;
        }
        stream.synchronize()?;
        Ok(values)
    }

    /// Queues a copy of an array that is no longer than this one.
    pub(crate) fn copy_from(&mut self, other: &Self) -> Result<(), DeviceError> {
        Ok(other.bytes.stream().memcpy_dtod(&other.bytes, &mut self.bytes)?)
    }
}

/// Pinned host memory for asynchronous copies. cudarc's own type can only be copied whole.
pub(crate) struct Pinned {
    start: *mut u8,
    len: usize,
    stream: Arc<CudaStream>,
    /// An event recorded after the last copy.
    copied: CudaEvent,
}

// SAFETY: it owns its memory, and binds the context to whichever thread uses it.
unsafe impl Send for Pinned {}

impl Pinned {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Waits until the last copy has run.
    pub(crate) fn bytes(&mut self) -> Result<&mut [u8], DeviceError> {
        self.copied.synchronize()?;
        // SAFETY: the memory is this value's own and was zeroed, and no copy can be queued while it is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// Queues a copy of the first `len` bytes.
    pub(crate) fn send(&mut self, to: Ptr<u8>, len: usize) -> Result<(), DeviceError> {
        self.send_part(to, 0..len)
    }

    /// Queues a copy of these bytes.
    pub(crate) fn send_part(&mut self, to: Ptr<u8>, part: Range<usize>) -> Result<(), DeviceError> {
        assert!(part.start <= part.end && part.end <= self.len);
        self.stream.context().bind_to_thread()?;
        // SAFETY: the bytes are within the allocation, and are neither lent nor freed before the event has passed.
        unsafe {
            let bytes = std::slice::from_raw_parts(self.start.add(part.start), part.len());
            result::memcpy_htod_async(to.0, bytes, self.stream.cu_stream())
        }?;
        Ok(self.copied.record(&self.stream)?)
    }

    /// Queues a copy to the first `len` bytes.
    pub(crate) fn fetch(&mut self, from: Ptr<u8>, len: usize) -> Result<(), DeviceError> {
        self.fetch_part(from, 0..len)
    }

    /// Queues a copy to these bytes.
    pub(crate) fn fetch_part(&mut self, from: Ptr<u8>, part: Range<usize>) -> Result<(), DeviceError> {
        assert!(part.start <= part.end && part.end <= self.len);
        self.stream.context().bind_to_thread()?;
        if !part.is_empty() {
            // SAFETY: as in `send_part`.
            unsafe {
                let bytes = std::slice::from_raw_parts_mut(self.start.add(part.start), part.len());
                result::memcpy_dtoh_async(bytes, from.0, self.stream.cu_stream())
            }?;
        }
        Ok(self.copied.record(&self.stream)?)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // After a fault a copy may never be known to have ended, so the memory is leaked.
        if self.stream.synchronize().is_ok() {
            // SAFETY: it came from `malloc_host`, and no copy is queued.
            let _ = unsafe { result::free_host(self.start.cast()) };
        }
    }
}

impl Gpu {
    /// The free and the total device memory, in bytes.
    pub(crate) fn memory(&self) -> Result<(usize, usize), DeviceError> {
        self.synchronize()?;
        Ok(result::mem_get_info()?)
    }

    /// Allocates uninitialized memory, which may hold anything, including NaN.
    pub(crate) fn alloc<T: Pod>(&self, len: usize) -> Result<Array<T>, DeviceError> {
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

    pub(crate) fn zeros<T: Pod>(&self, len: usize) -> Result<Array<T>, DeviceError> {
        let mut array = self.alloc(len)?;
        self.stream.memset_zeros(&mut array.bytes)?;
        Ok(array)
    }

    pub(crate) fn upload<T: Pod>(&self, values: &[T]) -> Result<Array<T>, DeviceError> {
        let mut array = self.alloc(values.len())?;
        array.write(0, values).map(|()| array)
    }

    pub(crate) fn pinned(&self, len: usize) -> Result<Pinned, DeviceError> {
        let copied = self.stream.context().new_event(None)?;
        // SAFETY: the memory is zeroed before anything reads it.
        let start = unsafe {
            let start = result::malloc_host(len.max(1), 0).map_err(|error| match error.0 {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => DeviceError::OutOfMemory(len),
                _ => error.into(),
            })?;
            start.write_bytes(0, len);
            start.cast()
        };
        Ok(Pinned { start, len, stream: Arc::clone(&self.stream), copied })
    }
}
