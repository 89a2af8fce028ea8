//! What `hilt bench` prints. Its figures are not checked, since no test is timed.

use std::process::Command;

use hilt_testkit::tiny_model;

fn bench(args: &[&str]) -> Result<Vec<Vec<String>>, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hilt-dev"));
    let output = command.env_clear().arg("bench").arg(tiny_model("llama3")).args(args).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let text = String::from_utf8(output.stdout).unwrap();
    Ok(text.lines().map(|line| line.split_whitespace().map(String::from).collect()).collect())
}

#[test]
fn each_workload_gets_its_speed_its_ceiling_and_its_latencies() {
    let lines = bench(&["--backend", "cpu", "--max-seq-len", "2000", "--quantization", "int4"]).unwrap();
    assert_eq!(lines[0][..2], ["Memory", "reads"]);
    let rows = &lines[lines.len() - 5..];
    assert_eq!(rows.iter().map(|row| &row[0]).collect::<Vec<_>>(), ["decode", "prefill", "batch", "long", "agents"]);
    let is_figure = |cell: &String| cell.trim_end_matches('%').parse::<f64>().is_ok_and(f64::is_finite);
    let figures: Vec<_> = rows.iter().map(|row| row.iter().filter(|cell| is_figure(cell)).count()).collect();
    // A single token has no gaps, and `long` does not fit the context.
    assert_eq!(figures, [7, 5, 7, 0, 7], "{rows:?}");
    assert_eq!(rows[3][1], "skipped:");
}

#[test]
fn workloads_are_picked_by_name_and_any_backend_will_do() {
    let lines = bench(&["--backend", "fake", "--only", "prefill", "--rounds", "2"]).unwrap();
    let row = lines.last().unwrap();
    assert_eq!((lines.len(), [&*row[0], &row[2], &row[3]]), (3, ["prefill", "-", "-"]));
    assert!(bench(&["--only", "fast"]).unwrap_err().contains("decode, prefill, batch, long, agents"));
}
