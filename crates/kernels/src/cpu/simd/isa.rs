//! Which instructions this processor has, and the way from that to generic code.

use super::Simd;
#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
#[cfg(target_arch = "x86_64")]
use super::avx512::{Avx512Bf16, Avx512Dot};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
use crate::Dtype;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Dot<true>, Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Dot<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Dot<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

impl Isa {
    /// Every instruction set that there are kernels for on this processor, fastest first.
    pub fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            Avx512Dot::detect().map(Level::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512Dot::detect().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Level::Neon),
            Some(Level::Portable(Portable)),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The same, and then `avx512-bf16` if the processor has it. That is used only when asked for: it rounds the inputs
    /// of bf16 layers to bf16, and only some processors are faster for it.
    pub fn all() -> Vec<Self> {
        let optional: [Option<Level>; _] = [
            #[cfg(target_arch = "x86_64")]
            Avx512Dot::detect().zip(Avx512Bf16::detect()).map(|(vnni, bf16)| Level::Avx512Bf16(vnni, bf16)),
        ];
        Self::available().into_iter().chain(optional.into_iter().flatten().map(Self)).collect()
    }

    /// The least precise type that the inputs of a layer that is not quantized are rounded to.
    pub(crate) fn precision(self) -> Dtype {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(..) => Dtype::Bf16,
            _ => Dtype::F32,
        }
    }

    /// `avx512-bf16`, `avx512-vnni`, `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16(..) => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "neon",
            Level::Portable(_) => "portable",
        }
    }

    pub(crate) fn lanes(self) -> usize {
        fn lanes<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_simd!(self, |simd| lanes(simd))
    }
}

/// Evaluates an expression that is generic over [`super::Dot`] for an [`Isa`] known at run time.
macro_rules! with_dot {
    ($isa:expr, |$dot:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx512Bf16($dot, _) | $crate::cpu::simd::Level::Avx512Vnni($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx512($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx2($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Level::Neon($dot) => $body,
            $crate::cpu::simd::Level::Portable($dot) => $body,
        }
    };
}
pub(crate) use with_dot;

/// The same for [`Simd`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::simd::with_dot!($isa, |dot| {
            let $simd = $crate::cpu::simd::Dot::floats(dot);
            $body
        })
    };
}
pub(crate) use with_simd;
