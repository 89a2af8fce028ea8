//! `hilt bench`: an executor's speed and latencies on fixed workloads, beside the most that the machine could do.

mod roofline;
mod workload;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::roofline::Roofline;
pub use self::workload::Workload;
use crate::Executor;

/// An executor, ready to be timed.
pub struct Benchmark {
    executor: Arc<dyn Executor>,
    roofline: Option<Roofline>,
    rng: fastrand::Rng,
}

/// One workload's figures. As text, it is a row under [`Benchmark::heading`].
pub struct Score {
    name: &'static str,
    /// The median of the rounds.
    tokens_per_second: f64,
    ceiling: Option<f64>,
    /// Sorted, from all the rounds.
    first_tokens: Vec<Duration>,
    gaps: Vec<Duration>,
}

impl Benchmark {
    /// If `roofline` is `None`, the scores include no theoretical ceilings.
    pub fn new(executor: Arc<dyn Executor>, roofline: Option<Roofline>) -> Self {
        Self { executor, roofline, rng: fastrand::Rng::with_seed(1) }
    }

    /// The machine's rates, and the names of the columns.
    pub fn heading(&self) -> String {
        let rates = self.roofline.as_ref().map(|Roofline { ceilings, .. }| {
            let kinds = [
                ("f32", Some(ceilings.f32)),
                ("int16", Some(ceilings.int16)),
                ("bf16", ceilings.bf16),
                ("int8", Some(ceilings.int8)),
            ];
            let rates: Vec<_> =
                kinds.iter().filter_map(|&(kind, rate)| Some(format!("{:.0} in {kind}", rate? / 1e9))).collect();
            format!(
                "Memory reads {:.1} GB/s. Billions of operations a second: {}.\n\n",
                ceilings.memory / 1e9,
                rates.join(", ")
            )
        });
        let groups = format!("{:38}{:>18}{:>18}", "", "first token, ms", "next token, ms");
        let columns = row(["workload", "tokens/s", "ceiling", "share", "median", "worst", "median", "worst"]);
        format!("{}{groups}\n{columns}", rates.unwrap_or_default())
    }

    /// Runs a workload `rounds` times. `None` if its sequences are longer than the executor allows.
    pub async fn run(&mut self, workload: &Workload, rounds: usize) -> Result<Option<Score>, String> {
        if workload.seq_len() > self.executor.limits().max_seq_len {
            return Ok(None);
        }
        // Warm up. The first steps touch memory for the first time, and the engine keeps them short until it has
        // measured its speed.
        Workload { requests: 1, shared: 0, own: 64, output: 2, ..*workload }.run(&self.executor, &mut self.rng).await?;

        let tokens = workload.counted_tokens() as f64;
        let mut speeds = Vec::new();
        let mut first_tokens = Vec::new();
        let mut gaps = Vec::new();
        for _ in 0..rounds.max(1) {
            let run = workload.run(&self.executor, &mut self.rng).await?;
            speeds.push(tokens / run.seconds);
            first_tokens.extend(run.first_tokens);
            gaps.extend(run.gaps);
        }
        speeds.sort_by(f64::total_cmp);
        first_tokens.sort();
        gaps.sort();
        let ceiling = self.roofline.as_ref().map(|roofline| tokens / roofline.seconds(workload));
        Ok(Some(Score {
            name: workload.name,
            tokens_per_second: speeds[(speeds.len() - 1) / 2].midpoint(speeds[speeds.len() / 2]),
            ceiling,
            first_tokens,
            gaps,
        }))
    }
}

impl fmt::Display for Score {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cell = |figure: Option<String>| figure.unwrap_or_else(|| "-".into());
        let milliseconds = |time: Option<&Duration>| cell(time.map(|time| format!("{:.1}", time.as_secs_f64() * 1e3)));
        out.write_str(&row([
            self.name,
            &format!("{:.1}", self.tokens_per_second),
            &cell(self.ceiling.map(|ceiling| format!("{ceiling:.1}"))),
            &cell(self.ceiling.map(|ceiling| format!("{:.0}%", 100.0 * self.tokens_per_second / ceiling))),
            &milliseconds(self.first_tokens.get(self.first_tokens.len() / 2)),
            &milliseconds(self.first_tokens.last()),
            &milliseconds(self.gaps.get(self.gaps.len() / 2)),
            &milliseconds(self.gaps.last()),
        ]))
    }
}

fn row([name, speed, ceiling, share, latencies @ ..]: [&str; 8]) -> String {
    let latencies = latencies.map(|latency| format!(" {latency:>8}")).concat();
    format!("{name:8} {speed:>10} {ceiling:>10} {share:>7}{latencies}")
}
