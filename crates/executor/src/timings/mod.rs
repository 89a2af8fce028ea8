//! What `hilt check --timings` reports, as a table and as JSON.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod tuning;

use std::fmt;

use serde::Serialize;

#[cfg(feature = "cuda")]
pub use self::cuda::{time_cuda, time_tuned_cuda};
#[cfg(feature = "cuda")]
pub use self::tuning::tune_cuda;

/// How fast a device is, beside its own ceilings.
#[derive(Clone, Debug, Serialize)]
pub struct Timings {
    /// The device and its kernels.
    pub device: String,
    /// A large copy's rate, counting both reads and writes.
    pub bytes_per_second: f64,
    /// The rate of a large square GEMM, by whichever of Hilt and cuBLAS is faster.
    pub flops_per_second: f64,
    /// What was timed.
    pub timings: Vec<Timing>,
}

/// One piece of work.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// The name of the operation, with its shape.
    pub name: String,
    /// How long it took.
    pub microseconds: f64,
    /// The fewest bytes that it must move.
    pub bytes: f64,
    /// The arithmetic that the work must do. Operations that can be done in FP8 count half.
    pub flops: f64,
    /// The roofline time (the longer of memory and arithmetic at the peak rates) divided by the measured time.
    pub share_of_ceiling: f64,
    /// cuBLAS's time, for a GEMM, if cuBLAS is available.
    pub cublas_microseconds: Option<f64>,
    /// The throughput, if a whole model was timed.
    pub tokens_per_second: Option<f64>,
}

impl fmt::Display for Timings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.bytes_per_second / 1e9;
        let flops = self.flops_per_second / 1e12;
        writeln!(out, "{}: copies {bytes:.0} GB/s, multiplies at {flops:.0} TFLOP/s", self.device)?;
        writeln!(out, "  {:56}{:>12}{:>12}{:>11}{:>10}", "", "µs", "of ceiling", "of cuBLAS", "tokens/s")?;
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        for Timing { name, microseconds, share_of_ceiling, cublas_microseconds, tokens_per_second, .. } in &self.timings
        {
            let cublas = cublas_microseconds.map(|theirs| percent(theirs / microseconds)).unwrap_or_default();
            let tokens = tokens_per_second.map(|rate| format!("{rate:.0}")).unwrap_or_default();
            let line =
                format!("{name:56}{microseconds:>12.1}{:>12}{cublas:>11}{tokens:>10}", percent(*share_of_ceiling));
            writeln!(out, "  {}", line.trim_end())?;
        }
        Ok(())
    }
}
