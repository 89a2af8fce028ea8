//! Intel's Advanced Matrix Extensions, from Sapphire Rapids on. Stable Rust has no intrinsics for them.
//!
//! Every `unsafe` block here has the same reason: a value of `Amx` is made only by `detect`, so the instructions exist and
//! the kernel allows them, and pointers are vouched for by the caller. The compiler never uses tile registers itself, so they
//! keep their contents from one block of assembly to the next.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::avx512::Avx512Dot;
use super::tiles::{TileRegisters, TileShape, Tiles};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx {
    /// The vector instructions that go with the tiles.
    pub(crate) vectors: Avx512Dot<true>,
}

impl Amx {
    pub(crate) fn detect() -> Option<Self> {
        /// AMX-BF16, AMX-TILE and AMX-INT8, in EDX of CPUID's leaf 7.
        const FEATURES: u32 = (1 << 22) | (1 << 24) | (1 << 25);
        const ARCH_REQ_XCOMP_PERM: libc::c_ulong = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_ulong = 18;

        let vectors = Avx512Dot::detect()?;
        if __cpuid_count(7, 0).edx & FEATURES != FEATURES {
            return None;
        }
        // Tiles make a thread's saved state larger, so Linux gives them only to a process that asks.
        let is_allowed = unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0;
        is_allowed.then_some(Self { vectors })
    }
}

/// The operand of `ldtilecfg`.
#[derive(Default)]
#[repr(C, align(64))]
struct Config {
    palette: u8,
    /// The row at which an interrupted instruction resumes, and then reserved bytes.
    zeros: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// The registers belong to one thread, so this is not `Send`.
pub(crate) struct AmxRegisters(PhantomData<*const ()>);

impl Tiles for Amx {
    type Registers = AmxRegisters;

    #[inline(always)]
    fn configure(self, shapes: [TileShape; 8]) -> AmxRegisters {
        let mut config = Config { palette: 1, ..Config::default() };
        for (tile, shape) in shapes.iter().enumerate() {
            config.row_bytes[tile] = (shape.words * size_of::<u32>()) as u16;
            config.rows[tile] = shape.rows as u8;
        }
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const config, options(readonly, nostack, preserves_flags)) };
        AmxRegisters(PhantomData)
    }
}

impl TileRegisters for AmxRegisters {
    #[inline(always)]
    fn zero<const T: usize>(&mut self) {
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: usize) {
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 1]", const T, in(reg) from, in(reg) stride, options(readonly, nostack, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const T, options(nostack, preserves_flags))
        };
    }

    #[inline(always)]
    fn dot_bf16<const C: usize, const A: usize, const B: usize>(&mut self) {
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nomem, nostack, preserves_flags))
        };
    }

    #[inline(always)]
    fn dot_bytes<const C: usize, const A: usize, const B: usize>(&mut self, is_b_unsigned: bool) {
        assert!(is_b_unsigned, "weights are unsigned on x86");
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nomem, nostack, preserves_flags))
        };
    }
}

/// Releases the tiles. A thread whose tiles are in use has slower context switches, and keeps its core out of deep
/// sleep.
impl Drop for AmxRegisters {
    #[inline(always)]
    fn drop(&mut self) {
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
