//! Lenient parsing of numbers and enum names, in flags and in the YAML file.

use std::str::FromStr;

use clap::ValueEnum;

/// Above this, an `f64` does not hold every whole number.
const MAX_EXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// The plain digits of a whole number that is written as `1e3`, `1000.0` or `1_000`.
pub(super) fn as_digits(text: &str) -> Option<String> {
    let number: f64 = text.trim().replace('_', "").parse().ok()?;
    (number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER).then(|| (number as i64).to_string())
}

/// Parses a flag's value.
pub(super) fn whole_number<T: FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    let digits = as_digits(text).ok_or("expected a whole number")?;
    digits.parse().map_err(|error: T::Err| error.to_string())
}

/// Parses one of a setting's names, in any case.
pub(super) fn word<T: ValueEnum>(name: &str) -> Result<T, String> {
    T::from_str(name.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        format!("`{name}` is not one of: {}", names.join(", "))
    })
}

/// Hilt's and trtllm-serve's names for a backend may be in any case. A plugin's name is matched as it is.
pub(super) fn backend_name(name: String) -> String {
    let lower_case = name.to_ascii_lowercase();
    match lower_case.as_str() {
        "auto" | "cpu" | "cuda" | "pytorch" | "tensorrt" => lower_case,
        "trt" => "tensorrt".into(),
        _ => name,
    }
}

/// Whether a variable's value switches something on, by the rule of `huggingface_hub`.
pub(super) fn means_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].iter().any(|word| word.eq_ignore_ascii_case(value))
}

/// Lets the YAML file spell an enum's values as its flag does, in any case.
macro_rules! named_like_its_flag {
    ($($kind:ty),*) => {$(
        impl TryFrom<String> for $kind {
            type Error = String;

            fn try_from(name: String) -> Result<Self, String> {
                super::spelling::word(&name)
            }
        }
    )*};
}
pub(super) use named_like_its_flag;
