//! E4M3, the 8-bit float, from its definition and apart from the kernels' own conversions.

use std::sync::LazyLock;

const NAN: u8 = 0x7f;
const SIGN: u8 = 0x80;

/// The value of each code. There is no infinity.
pub(crate) static VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let exponent = (code >> 3 & 15) as i32;
        let eighths = (code & 7) as f32 / 8.0;
        let size = match exponent {
            _ if code as u8 & !SIGN == NAN => f32::NAN,
            0 => eighths * 2.0_f32.powi(-6),
            _ => (1.0 + eighths) * 2.0_f32.powi(exponent - 7),
        };
        if code as u8 & SIGN == 0 { size } else { -size }
    })
});

/// The nearest finite code, with ties to the even one.
pub(crate) fn nearest(x: f32) -> u8 {
    if x.is_nan() {
        return NAN;
    }
    let finite = &VALUES[..NAN.into()];
    let above = finite.partition_point(|&value| value < x.abs()).clamp(1, finite.len() - 1);
    let middle = finite[above - 1].midpoint(finite[above]);
    let is_nearer_below = x.abs() < middle || (x.abs() == middle && above % 2 == 1);
    (above - usize::from(is_nearer_below)) as u8 | if x.is_sign_negative() { SIGN } else { 0 }
}
