//! The rules for `hilt-serve` alone.

use std::collections::BTreeSet;

use super::imports::{Import, ROOT, SourceFile, top_level};

/// A top-level module may import only those listed above it.
const ORDER: &[&str] = &[
    // Leaves.
    "config",
    "text",
    "images",
    "file_size_limit",
    "logging",
    "lifecycle",
    "startup",
    "tls",
    "listener",
    "tenants",
    // The model: its files, constraints on its output, its chat format, the loading of all these, and its adapters.
    "hub",
    "grammar",
    "format",
    "model",
    "lora",
    // Modules that only record data.
    "telemetry",
    "store",
    // The path from a request to the executor.
    "transfer",
    "pipeline",
    // Which executors there are, and which models are loaded on them.
    "backends",
    "models",
    // What every handler is given, and the helpers that handlers share.
    "state",
    "http",
    // The APIs.
    "batches",
    "middleware",
    "routes",
    // Wiring.
    "registry",
    "server",
    "bench",
    "chat",
    "inspect",
    "run_batch",
    "command",
    "fuzz",
    ROOT,
];

pub(super) fn check(files: &[SourceFile], imports: &[Import]) -> Vec<String> {
    let mut faults = unlisted_modules(files);
    for import in imports {
        if goes_against_order(import) {
            let from = top_level(&import.from);
            let to = top_level(&import.to);
            faults.push(format!("{import}, but `{to}` comes after `{from}` in the order of modules"));
        }
        if crosses_routes(import) {
            faults.push(format!("{import}, but a route may not import another"));
        }
    }
    faults.extend(misplaced_generate_calls(files));
    faults
}

/// `Executor::generate` has one caller, which is in `pipeline`.
fn misplaced_generate_calls(files: &[SourceFile]) -> Vec<String> {
    let mut faults = Vec::new();
    let mut calls_in_pipeline = 0;
    for file in files {
        let calls = file.text.matches(".generate(").count() + file.text.matches("Executor::generate(").count();
        if top_level(&file.module()) == "pipeline" {
            calls_in_pipeline += calls;
        } else if calls > 0 {
            faults.push(format!("{} calls `Executor::generate`, which only `pipeline` may", file.path.display()));
        }
    }
    if calls_in_pipeline != 1 {
        faults.push(format!("`Executor::generate` has {calls_in_pipeline} callers in `pipeline`, not one"));
    }
    faults
}

fn unlisted_modules(files: &[SourceFile]) -> Vec<String> {
    let modules: BTreeSet<_> = files.iter().map(|file| top_level(&file.module()).to_owned()).collect();
    let unlisted = modules.iter().filter(|module| !ORDER.contains(&module.as_str()));
    unlisted.map(|module| format!("`{module}` needs a place in the order of modules, in {}", file!())).collect()
}

fn goes_against_order(import: &Import) -> bool {
    let position = |path: &[String]| ORDER.iter().position(|&module| module == top_level(path));
    match (position(&import.from), position(&import.to)) {
        (Some(from), Some(to)) => to > from,
        // A module that is not listed has been reported already.
        _ => false,
    }
}

/// `routes/mod.rs` lists the routes. Any other file in `routes` may import only from its own route.
fn crosses_routes(import: &Import) -> bool {
    match (import.from.as_slice(), import.to.as_slice()) {
        ([from, route, ..], [to, rest @ ..]) if from == "routes" && to == "routes" => rest.first() != Some(route),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::super::imports::{example_crate, find};
    use super::*;

    /// The faults of a sound crate once this file is added to it.
    fn faults_with(path: &str, text: &str) -> Vec<String> {
        let files = example_crate(&[
            ("lib.rs", "pub use state::AppState;"),
            ("state.rs", "use crate::pipeline::Pipeline;"),
            ("pipeline/mod.rs", "fn submit() { executor.generate(request) }"),
            ("routes/health.rs", "use crate::AppState;"),
            (path, text),
        ]);
        check(&files, &find(&files).unwrap())
    }

    #[test]
    fn an_import_against_the_order_is_found() {
        assert_eq!(
            faults_with("store/items.rs", "use crate::AppState;"),
            ["store/items.rs:1 imports `crate::AppState`, but `state` comes after `store` in the order of modules"]
        );
        assert!(faults_with("http.rs", "use crate::AppState;").is_empty());
    }

    #[test]
    fn a_module_that_is_not_listed_is_found() {
        let faults = faults_with("extras.rs", "");
        assert!(matches!(&faults[..], [fault] if fault.starts_with("`extras` needs a place")), "{faults:?}");
    }

    #[test]
    fn a_second_caller_of_generate_is_found() {
        let faults = faults_with("pipeline/other.rs", "fn f() { executor.generate(request) }");
        assert_eq!(faults, ["`Executor::generate` has 2 callers in `pipeline`, not one"]);
        let faults = faults_with("routes/chat.rs", "fn f() { executor.generate(request) }");
        assert_eq!(faults, ["routes/chat.rs calls `Executor::generate`, which only `pipeline` may"]);
    }

    #[test]
    fn a_route_that_imports_another_is_found() {
        for (path, text, faults) in [
            ("routes/chat.rs", "use super::health::probe;", 1),
            ("routes/chat.rs", "use crate::{state, routes::health};", 1),
            ("routes/chat.rs", "use crate::routes;", 1),
            ("routes/chat/mod.rs", "use super::health;", 1),
            ("routes/chat/reply.rs", "use super::super::health;", 1),
            ("routes/chat/reply.rs", "use super::request;", 0),
            ("routes/chat.rs", "use utoipa_axum::routes;", 0),
            ("routes/mod.rs", "use self::health::route;", 0),
        ] {
            assert_eq!(faults_with(path, text).len(), faults, "{path}: {text}");
        }
    }
}
