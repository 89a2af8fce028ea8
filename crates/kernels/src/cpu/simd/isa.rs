//! Detects this processor's instruction sets, and dispatches to code that is generic over them.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use super::amx::Amx;
#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
#[cfg(target_arch = "x86_64")]
use super::avx512::{Avx512Bf16, Avx512Dot};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
use super::{Dot, Simd};
use crate::{Dtype, KvIntegers};

/// An instruction set that this processor has, and what it multiplies 16-bit weights in.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    pub(crate) level: Level,
    pub(crate) products: Products,
}

/// The vector instructions.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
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

/// What bf16 and f16 weights are multiplied in. Those that multiply in bf16 take f16 weights as 16-bit integers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Products {
    F32,
    Int16,
    #[cfg(target_arch = "x86_64")]
    Bf16(Avx512Bf16),
    /// bf16 on AMX's tiles, which also take the integers of quantized layers.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(Amx),
    /// Like `Amx`, on a software model of the tiles.
    SimulatedAmx,
}

impl Isa {
    /// Every instruction set that there are kernels for on this processor, fastest first. These multiply floats in `f32`.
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
        levels.into_iter().flatten().map(|level| Self { level, products: Products::F32 }).collect()
    }

    /// The instruction sets that multiply in 16 bits, which are faster, followed by those of `available`.
    pub fn all() -> Vec<Self> {
        let exact = Self::available();
        let mut all = Vec::new();
        let with_fast_integers = exact.iter().filter(|isa| isa.has_fast_int16());
        all.extend(with_fast_integers.map(|&isa| Self { products: Products::Int16, ..isa }));
        #[cfg(target_arch = "x86_64")]
        if let Some(dot) = Avx512Bf16::detect() {
            let place = if dot.is_slower_than_int16() { 1 } else { 0 };
            all.insert(place, Self { products: Products::Bf16(dot), ..exact[0] });
        }
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        if let Some(amx) = Amx::detect() {
            all.insert(0, Self { products: Products::Amx(amx), ..exact[0] });
        }
        all.extend(exact);
        all
    }

    /// `amx-simulated`: the kernels for AMX on a software model of its instructions. It runs anywhere, slowly, and is for tests.
    pub fn simulated_amx() -> Self {
        Self { products: Products::SimulatedAmx, ..Self::available()[0] }
    }

    /// The integers that attention is fastest on with these kernels. `None` for those that multiply in `f32`.
    pub fn fastest_kv(self) -> Option<KvIntegers> {
        (self.precision() != Dtype::F32).then_some(KvIntegers::Int16)
    }

    /// x86 multiplies twice as many 16-bit integers in an instruction as floats. NEON does not.
    fn has_fast_int16(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.level, Level::Portable(_))
    }

    /// The least precise type that the inputs of a layer that is not quantized are rounded to. Scaled 16-bit integers
    /// count as f16, whose error is about the same.
    pub(crate) fn precision(self) -> Dtype {
        match self.products {
            Products::F32 => Dtype::F32,
            Products::Int16 => Dtype::F16,
            _ => Dtype::Bf16,
        }
    }

    /// Its name for `--cpu-kernels`, such as `amx`, `avx512-bf16`, `avx2-int16` or `avx2`.
    pub fn name(self) -> &'static str {
        match (self.products, self.level) {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            (Products::Amx(_), _) => "amx",
            (Products::SimulatedAmx, _) => "amx-simulated",
            #[cfg(target_arch = "x86_64")]
            (Products::Bf16(_), _) => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            (Products::Int16, Level::Avx512Vnni(_)) => "avx512-vnni-int16",
            #[cfg(target_arch = "x86_64")]
            (Products::Int16, Level::Avx512(_)) => "avx512-int16",
            #[cfg(target_arch = "x86_64")]
            (Products::Int16, Level::Avx2(_)) => "avx2-int16",
            #[cfg(target_arch = "x86_64")]
            (Products::F32, Level::Avx512Vnni(_)) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            (Products::F32, Level::Avx512(_)) => "avx512",
            #[cfg(target_arch = "x86_64")]
            (Products::F32, Level::Avx2(_)) => "avx2",
            #[cfg(target_arch = "aarch64")]
            (_, Level::Neon(_)) => "neon",
            (_, Level::Portable(_)) => "portable",
        }
    }

    /// See [`Dot::WHOLE_SUMS`].
    pub(crate) fn has_whole_sums(self) -> bool {
        fn has_whole_sums<D: Dot>(_: D) -> bool {
            D::WHOLE_SUMS
        }
        with_dot!(self, |dot| has_whole_sums(dot))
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
        match $isa.level {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Level::Avx512Vnni($dot) => $body,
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

/// Like `with_dot`, for an expression that is generic over [`Simd`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::simd::with_dot!($isa, |dot| {
            let $simd = $crate::cpu::simd::Dot::floats(dot);
            $body
        })
    };
}
pub(crate) use with_simd;
