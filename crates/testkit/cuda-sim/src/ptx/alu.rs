//! The instructions that each lane computes for itself.

use half::bf16;

use super::{Compute, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::e4m3;

/// A type that a register can hold.
trait Bits: Copy {
    fn get(bits: u64) -> Self;
    fn put(self) -> u64;
}

macro_rules! integer_bits {
    ($($kind:ty),*) => {$(
        impl Bits for $kind {
            fn get(bits: u64) -> Self {
                bits as Self
            }

            fn put(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integer_bits!(u8, i8, u16, i16, u32, i32, u64, i64);

impl Bits for bool {
    fn get(bits: u64) -> Self {
        bits & 1 == 1
    }

    fn put(self) -> u64 {
        self.into()
    }
}

impl Bits for f32 {
    fn get(bits: u64) -> Self {
        Self::from_bits(bits as u32)
    }

    fn put(self) -> u64 {
        self.to_bits().into()
    }
}

/// A function of one lane's values, as a loop over all lanes, with how many values it takes.
macro_rules! lanes {
    (|$($name:ident: $kind:ty),+| $body:expr) => {{
        let compute: Compute = |[$($name,)+ ..]| {
            std::array::from_fn(|lane| {
                $(let $name = <$kind>::get($name[lane]);)+
                Bits::put($body)
            })
        };
        Some((compute, [$(stringify!($name)),+].len()))
    }};
}

/// Evaluates `$body` with `$T` as the integer type of this name.
macro_rules! with_integer {
    ($name:expr, |$T:ident| $body:expr) => {
        with_integer!($name, $T, $body, "u8" => u8, "s8" => i8, "u16" | "b16" => u16, "s16" => i16, "u32" | "b32" => u32, "s32" => i32, "u64" | "b64" => u64, "s64" => i64)
    };
    ($name:expr, $T:ident, $body:expr, $($pattern:pat => $kind:ty),*) => {
        match $name {
            $($pattern => {
                type $T = $kind;
                $body
            })*
            _ => None,
        }
    };
}

pub(super) fn lookup(parts: &[&str]) -> Option<(Compute, usize)> {
    match *parts {
        ["mov", "pred" | "f32" | "b16" | "u16" | "b32" | "u32" | "s32" | "b64" | "u64" | "s64"] => lanes!(|a: u64| a),
        ["selp", "f32" | "b16" | "u16" | "b32" | "u32" | "s32" | "b64" | "u64" | "s64"] => {
            lanes!(|a: u64, b: u64, choice: bool| if choice { a } else { b })
        }
        ["and", "pred" | "b16" | "b32" | "b64"] => lanes!(|a: u64, b: u64| a & b),
        ["or", "pred" | "b16" | "b32" | "b64"] => lanes!(|a: u64, b: u64| a | b),
        ["xor", "pred" | "b16" | "b32" | "b64"] => lanes!(|a: u64, b: u64| a ^ b),
        ["not", "pred" | "b16" | "b32" | "b64"] => lanes!(|a: u64| !a),
        ["cvta", "to", "global", "u64"] | ["cvta", "global", "u64"] => lanes!(|a: u64| a),
        ["cvta", "param", "u64"] => lanes!(|a: u64| PARAMETER_WINDOW + a),
        ["cvta", "shared", "u64"] => lanes!(|a: u32| SHARED_WINDOW + u64::from(a)),
        ["cvta", "to", "shared", "u64"] => lanes!(|a: u64| a.wrapping_sub(SHARED_WINDOW)),
        ["cvt", ref rest @ ..] => convert(rest),
        ["fma", "rn", "bf16x2"] => lanes!(|a: u32, b: u32, c: u32| {
            let half = |shift: u32| {
                let [a, b, c] = [a, b, c].map(|pair| bf16::from_bits((pair >> shift) as u16).to_f64());
                u32::from(bf16::from_f64(a * b + c).to_bits()) << shift
            };
            half(0) | half(16)
        }),
        [ref rest @ .., "f32"] => float(rest),
        [ref rest @ .., kind] => integer(rest, kind),
        [] => None,
    }
}

#[allow(clippy::unnecessary_cast, reason = "the casts are for every pair of types")]
fn convert(parts: &[&str]) -> Option<(Compute, usize)> {
    match *parts {
        ["rn", "bf16", "f32"] => lanes!(|a: f32| bf16::from_f32(a).to_bits()),
        ["rn", "bf16x2", "f32"] => lanes!(|high: f32, low: f32| u32::from(bf16::from_f32(high).to_bits()) << 16
            | u32::from(bf16::from_f32(low).to_bits())),
        ["rn", "satfinite", "e4m3x2", "f32"] => {
            lanes!(|high: f32, low: f32| u16::from_le_bytes([e4m3::nearest(low), e4m3::nearest(high)]))
        }
        ["f32", "bf16"] => lanes!(|a: u16| bf16::from_bits(a).to_f32()),
        ["f32", "f16"] => lanes!(|a: u16| half::f16::from_bits(a).to_f32()),
        ["rni", "f32", "f32"] => lanes!(|a: f32| a.round_ties_even()),
        ["rn", "f32", from] => with_integer!(from, |T| lanes!(|a: T| a as f32)),
        ["rzi", to, "f32"] => with_integer!(to, |T| lanes!(|a: f32| a as T)),
        [to, from] => with_integer!(to, |To| with_integer!(from, |From| lanes!(|a: From| a as To))),
        _ => None,
    }
}

fn float(parts: &[&str]) -> Option<(Compute, usize)> {
    match *parts {
        ["add"] | ["add", "rn"] => lanes!(|a: f32, b: f32| a + b),
        ["sub"] | ["sub", "rn"] => lanes!(|a: f32, b: f32| a - b),
        ["mul"] | ["mul", "rn"] => lanes!(|a: f32, b: f32| a * b),
        ["div", "rn" | "approx"] => lanes!(|a: f32, b: f32| a / b),
        // The product is exact in f64.
        ["fma", "rn"] => lanes!(|a: f32, b: f32, c: f32| (f64::from(a) * f64::from(b) + f64::from(c)) as f32),
        ["min"] => lanes!(|a: f32, b: f32| a.min(b)),
        ["max"] => lanes!(|a: f32, b: f32| a.max(b)),
        ["neg"] => lanes!(|a: f32| -a),
        ["abs"] => lanes!(|a: f32| a.abs()),
        ["rcp", "rn"] | ["rcp", "approx", "ftz"] => lanes!(|a: f32| 1.0 / a),
        ["rsqrt", "approx"] => lanes!(|a: f32| 1.0 / a.sqrt()),
        ["ex2", "approx", "ftz"] => lanes!(|a: f32| if a < -126.0 { 0.0 } else { a.exp2() }),
        ["lg2", "approx"] => lanes!(|a: f32| a.log2()),
        // Hardware loses accuracy outside the first turns, so to rely on it there is a bug.
        ["sin", "approx"] => lanes!(|a: f32| if a.abs() < 7.0 { a.sin() } else { f32::NAN }),
        ["cos", "approx"] => lanes!(|a: f32| if a.abs() < 7.0 { a.cos() } else { f32::NAN }),
        ["setp", "eq"] => lanes!(|a: f32, b: f32| a == b),
        ["setp", "ne"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_some_and(|order| order.is_ne())),
        ["setp", "lt"] => lanes!(|a: f32, b: f32| a < b),
        ["setp", "le"] => lanes!(|a: f32, b: f32| a <= b),
        ["setp", "gt"] => lanes!(|a: f32, b: f32| a > b),
        ["setp", "ge"] => lanes!(|a: f32, b: f32| a >= b),
        ["setp", "equ"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_none_or(|order| order.is_eq())),
        ["setp", "neu"] => lanes!(|a: f32, b: f32| a != b),
        ["setp", "ltu"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_none_or(|order| order.is_lt())),
        ["setp", "leu"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_none_or(|order| order.is_le())),
        ["setp", "gtu"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_none_or(|order| order.is_gt())),
        ["setp", "geu"] => lanes!(|a: f32, b: f32| a.partial_cmp(&b).is_none_or(|order| order.is_ge())),
        _ => None,
    }
}

#[allow(clippy::unnecessary_cast, reason = "the casts are for every type")]
fn integer(parts: &[&str], kind: &str) -> Option<(Compute, usize)> {
    match (parts, kind) {
        (["mul", "wide"], "u16" | "s16" | "u32" | "s32") => {
            with_integer!(kind, |T| lanes!(|a: T, b: T| (a as u64).wrapping_mul(b as u64)))
        }
        (["mad", "wide"], "u16" | "s16" | "u32" | "s32") => {
            with_integer!(kind, |T| lanes!(|a: T, b: T, c: u64| (a as u64).wrapping_mul(b as u64).wrapping_add(c)))
        }
        // Each bit of the table says whether one combination of the operands' bits gives 1.
        (["lop3"], "b32") => lanes!(|a: u32, b: u32, c: u32, table: u8| {
            let side = |operand: u32, is_set: bool| if is_set { operand } else { !operand };
            let matches = |row: u8| side(a, row & 4 != 0) & side(b, row & 2 != 0) & side(c, row & 1 != 0);
            (0..8).filter(|row| table >> row & 1 == 1).fold(0, |bits, row| bits | matches(row))
        }),
        (["popc"], "b32") => lanes!(|a: u32| a.count_ones()),
        (["brev"], "b32") => lanes!(|a: u32| a.reverse_bits()),
        (["bfind", "shiftamt"], "u32") => lanes!(|a: u32| if a == 0 { u32::MAX } else { a.leading_zeros() }),
        (["bfe"], "u32" | "u64") => with_integer!(kind, |T| lanes!(|a: T, start: u8, len: u8| (a as u64)
            .unbounded_shr(start.into())
            & !u64::MAX.unbounded_shl(len.into()))),
        (["bfi"], "b32" | "b64") => lanes!(|field: u64, into: u64, start: u8, len: u8| {
            let mask = (!u64::MAX.unbounded_shl(len.into())).unbounded_shl(start.into());
            into & !mask | field.unbounded_shl(start.into()) & mask
        }),
        (["prmt"], "b32") => lanes!(|low: u32, high: u32, selectors: u32| {
            let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
            // A selector's top bit asks for the byte's sign.
            let select = |selector: u32| (bytes[selector as usize & 7] as i8 >> (7 * (selector >> 3 & 1))) as u8;
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| select(selectors >> shift)))
        }),
        _ => with_integer!(kind, |T| match *parts {
            ["add"] => lanes!(|a: T, b: T| a.wrapping_add(b)),
            ["sub"] => lanes!(|a: T, b: T| a.wrapping_sub(b)),
            ["neg"] => lanes!(|a: T| a.wrapping_neg()),
            ["mul", "lo"] => lanes!(|a: T, b: T| a.wrapping_mul(b)),
            ["mul", "hi"] => lanes!(|a: T, b: T| ((a as i128).wrapping_mul(b as i128) >> T::BITS) as T),
            ["mad", "lo"] => lanes!(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
            // Lanes that sit an instruction out compute it too, on anything.
            ["div"] => lanes!(|a: T, b: T| a.checked_div(b).unwrap_or(!0)),
            ["rem"] => lanes!(|a: T, b: T| a.checked_rem(b).unwrap_or(!0)),
            ["min"] => lanes!(|a: T, b: T| a.min(b)),
            ["max"] => lanes!(|a: T, b: T| a.max(b)),
            ["shl"] => lanes!(|a: T, by: u32| a.unbounded_shl(by)),
            ["shr"] => lanes!(|a: T, by: u32| a.unbounded_shr(by)),
            ["setp", "eq"] => lanes!(|a: T, b: T| a == b),
            ["setp", "ne"] => lanes!(|a: T, b: T| a != b),
            ["setp", "lt"] => lanes!(|a: T, b: T| a < b),
            ["setp", "le"] => lanes!(|a: T, b: T| a <= b),
            ["setp", "gt"] => lanes!(|a: T, b: T| a > b),
            ["setp", "ge"] => lanes!(|a: T, b: T| a >= b),
            _ => None,
        }),
    }
}
