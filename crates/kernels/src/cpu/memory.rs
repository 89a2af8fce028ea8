//! Zeroed, aligned memory straight from the operating system, which costs nothing until it is touched.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::DeviceError;

pub(crate) const CACHE_LINE: usize = 64;

/// Sole owner of a range of a mapping, aligned to a cache line.
pub(crate) struct Slab {
    map: Arc<MmapRaw>,
    bytes: Range<usize>,
}

impl Slab {
    pub(crate) fn new(bytes: usize) -> Result<Self, DeviceError> {
        let map = MmapOptions::new().len(bytes.max(1)).no_reserve_swap().map_anon();
        Ok(Self { map: Arc::new(map.map_err(|_| DeviceError::OutOfMemory(bytes))?.into()), bytes: 0..bytes })
    }

    /// For memory that is streamed every step, where 4 KB pages would miss the TLB all the time.
    pub(crate) fn with_huge_pages(bytes: usize) -> Result<Self, DeviceError> {
        let slab = Self::new(bytes)?;
        // Only a hint: a kernel without huge pages refuses it, and all still works.
        #[cfg(target_os = "linux")]
        let _ = slab.map.advise(memmap2::Advice::HugePage);
        Ok(slab)
    }

    pub(crate) fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is inside the mapping, aligned, initialised, and no other slab overlaps it.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes.len() / size_of::<T>()) }
    }

    pub(crate) fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as for `as_slice`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes.len() / size_of::<T>()) }
    }

    fn start<T>(&self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.bytes.start).cast()
    }
}

/// Allocates weights contiguously, so that matrices smaller than a huge page can still use huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    rest: Option<Slab>,
}

impl Arena {
    const CHUNK: usize = 1 << 30;

    pub(crate) fn alloc(&mut self, bytes: usize) -> Result<Slab, DeviceError> {
        let padded = bytes.next_multiple_of(CACHE_LINE);
        let rest = match &mut self.rest {
            Some(rest) if rest.bytes.len() >= padded => rest,
            rest => rest.insert(Slab::with_huge_pages(padded.max(Self::CHUNK))?),
        };
        let start = rest.bytes.start;
        rest.bytes.start += padded;
        Ok(Slab { map: Arc::clone(&rest.map), bytes: start..start + bytes })
    }
}

/// A mutable slice that the tasks of one job write to, each in a part of its own.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: access goes through `part`, whose callers keep their parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The sub-slice of `len` elements from `start` on.
    pub(crate) fn narrowed(&self, start: usize, len: usize) -> Self {
        assert!(start.saturating_add(len) <= self.len);
        Self { start: self.start.wrapping_add(start), len, borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps this one may be in use.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start.saturating_add(len) <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// A part that several tasks may read at once.
    ///
    /// # Safety
    /// No part from [`part`](Self::part) that overlaps this one may be in use.
    #[inline(always)]
    pub(crate) unsafe fn shared_part(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start.saturating_add(len) <= self.len);
        // SAFETY: in bounds by the assertion, and never written by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

/// Activations: `[rows, width]` in `f32`.
///
/// Rows are padded with zeros to a multiple of [`Buffer::ALIGN`], so that kernels have no ragged ends.
pub struct Buffer {
    data: Slab,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl Buffer {
    /// Two of the widest vectors.
    pub(crate) const ALIGN: usize = 2 * super::simd::MAX_LANES;

    pub(crate) fn new(rows: usize, width: usize) -> Result<Self, DeviceError> {
        DeviceError::check_extent(&[rows, width])?;
        let stride = width.next_multiple_of(Self::ALIGN);
        Ok(Self { data: Slab::new(rows * stride * size_of::<f32>())?, width, stride })
    }

    /// A row with its padding.
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.data.as_slice()[row * self.stride..][..self.stride]
    }

    /// Where an element is, for a prefetch. The row need not exist.
    #[inline(always)]
    pub(crate) fn address(&self, row: usize, column: usize) -> *const u8 {
        self.data.start::<f32>().wrapping_add(row * self.stride + column).cast()
    }

    pub(crate) fn copy_row(&mut self, from: usize, to: usize) {
        self.data.as_mut_slice::<f32>().copy_within(from * self.stride..(from + 1) * self.stride, to * self.stride);
    }

    /// Some of its rows, as a buffer of their own.
    ///
    /// # Safety
    /// While that lives, nothing else may use those rows.
    pub(crate) unsafe fn alias_rows(&self, rows: Range<usize>) -> Self {
        let offset = |row: usize| self.data.bytes.start + row * self.stride * size_of::<f32>();
        let bytes = offset(rows.start)..offset(rows.end);
        assert!(bytes.end <= self.data.bytes.end);
        Self { data: Slab { map: Arc::clone(&self.data.map), bytes }, ..*self }
    }

    pub(crate) fn share(&mut self) -> SharedRows<'_> {
        SharedRows { stride: self.stride, data: Disjoint::new(self.data.as_mut_slice()) }
    }
}

/// A [`Buffer`] that the tasks of one job write to.
#[derive(Clone, Copy)]
pub(crate) struct SharedRows<'a> {
    data: Disjoint<'a, f32>,
    stride: usize,
}

impl<'a> SharedRows<'a> {
    /// The width of a row with its padding.
    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Where an element is, for a prefetch.
    #[inline(always)]
    pub(crate) fn address(&self, row: usize, column: usize) -> *const u8 {
        self.data.start.wrapping_add(row * self.stride + column).cast()
    }

    /// # Safety
    /// No other task may be using these columns of this row.
    #[inline(always)]
    pub(crate) unsafe fn columns(&self, row: usize, first: usize, len: usize) -> &'a mut [f32] {
        assert!(first + len <= self.stride);
        // SAFETY: the caller's promise.
        unsafe { self.data.part(row * self.stride + first, len) }
    }

    /// # Safety
    /// No other task may be using this row.
    #[inline(always)]
    pub(crate) unsafe fn row(&self, row: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.columns(row, 0, self.stride) }
    }
}

/// Working memory that grows to the largest size asked of it and is then reused.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` elements with stale contents, aligned to a cache line.
    pub(crate) fn take(&mut self, len: usize) -> &mut [f32] {
        let slack = CACHE_LINE / size_of::<f32>();
        if self.0.len() < len + slack {
            self.0.resize(len + slack, 0.0);
        }
        let offset = self.0.as_ptr().align_offset(CACHE_LINE).min(slack);
        &mut self.0[offset..][..len]
    }
}
