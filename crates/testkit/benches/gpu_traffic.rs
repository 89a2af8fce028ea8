//! Launches, round trips and bytes in a decoding step of one layer of each real shape, by the simulator's counters.
//!
//! `cargo xtask bench gpu_traffic` runs it, with the simulator posing as an H100.

use hilt_executor::model::Preset;
use hilt_testkit::traffic::{FORMATS, StepCounts, count_decoding, count_layer};

const CONTEXT: usize = 1024;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    println!(
        "{:14}{:>10}{:>8}{:>13}{:>10}{:>10}{:>8}",
        "", "launches", "graphs", "round trips", "MB", "least", "ratio"
    );
    for preset in Preset::ALL {
        // The layer sees its whole context, and the head is too small to count.
        let mut model = preset.scaled_down(1, 1);
        (model.layers[0].window, model.vocab) = (None, 64);
        let StepCounts { launches, graph_launches, round_trips, bytes, least_bytes } =
            count_decoding(&model, CONTEXT).await?;
        let (name, megabytes, least, ratio) = (preset.name(), bytes / 1e6, least_bytes / 1e6, bytes / least_bytes);
        println!(
            "{name:14}{launches:>10}{graph_launches:>8}{round_trips:>13}{megabytes:>10.1}{least:>10.1}{ratio:>8.3}"
        );
    }
    println!("\n{:32}{:>10}{:>10}{:>8}", "A layer of llama-3.1-8b in", "MB", "least", "ratio");
    for (name, weights, is_fp8_kv) in FORMATS {
        let [bytes, least] = count_layer(weights, is_fp8_kv, 8, CONTEXT)?;
        println!("{name:32}{:>10.1}{:>10.1}{:>8.3}", bytes / 1e6, least / 1e6, bytes / least);
    }
    Ok(())
}
