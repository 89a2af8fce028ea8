//! The rules of `docs/architecture.md` that the compiler cannot enforce.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::{cargo, workspace};

/// Who may depend on whom, even for tests.
const EDGES: &[(&str, &str)] = &[
    ("hilt-serve", "hilt-harmony"),
    ("hilt-harmony", "hilt-protocol"),
    ("hilt-serve", "hilt-protocol"),
    ("hilt-serve", "hilt-executor"),
    ("hilt-executor", "hilt-kernels"),
];
/// These may depend on any crate.
const TOOLS: [&str; 2] = ["hilt-testkit", "xtask"];

pub(crate) fn check() -> anyhow::Result<()> {
    let metadata = cargo(&["metadata", "--no-deps", "--format-version", "1"]).output()?;
    let mut faults = forbidden_edges(&serde_json::from_slice(&metadata.stdout).context("cargo metadata failed")?);

    let root = workspace().join("crates/serve/src");
    let mut sources = Vec::new();
    for file in files(&root)? {
        sources.push((file.strip_prefix(&root)?.to_owned(), std::fs::read_to_string(&file)?));
    }
    faults.extend(crossed_routes(&sources));
    let callers = sources.iter().map(|(_, source)| source.matches(".generate(").count()).sum::<usize>();
    faults.extend((callers != 1).then(|| format!("`Executor::generate` has {callers} callers in serve, not one")));

    ensure!(faults.is_empty(), "the layering is broken:\n  {}", faults.join("\n  "));
    Ok(())
}

fn forbidden_edges(metadata: &Value) -> Vec<String> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut faults = Vec::new();
    for package in list(&metadata["packages"]) {
        for dependency in list(&package["dependencies"]).iter().filter(|dependency| dependency["path"].is_string()) {
            let (from, to) = (package["name"].as_str().unwrap_or(""), dependency["name"].as_str().unwrap_or(""));
            if !TOOLS.contains(&from) && !EDGES.contains(&(from, to)) {
                faults.push(format!("{from} may not depend on {to}"));
            }
        }
    }
    faults
}

/// A route could reach another only through `routes::`, or by climbing out of its own module.
fn crossed_routes(sources: &[(PathBuf, String)]) -> Vec<String> {
    let crossing = sources.iter().filter(|(file, source)| {
        let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
        let climbs_out = || source.contains(&"super::".repeat(depth - 1));
        let names_routes = source.replace("utoipa_axum::routes", "").contains("routes::");
        file.starts_with("routes") && depth > 1 && (names_routes || climbs_out())
    });
    crossing.map(|(file, _)| format!("{} imports from another route", file.display())).collect()
}

fn files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push(path);
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_forbidden_edge_is_found() {
        let on = |name: &str| json!({"name": name, "path": "crates"});
        let metadata = json!({"packages": [
            {"name": "hilt-serve", "dependencies": [on("hilt-executor"), on("hilt-testkit"), {"name": "axum"}]},
            {"name": "hilt-testkit", "dependencies": [on("hilt-kernels")]},
        ]});
        assert_eq!(forbidden_edges(&metadata), ["hilt-serve may not depend on hilt-testkit"]);
    }

    #[test]
    fn a_route_that_imports_another_is_found() {
        for (file, source, is_fault) in [
            ("routes/chat.rs", "use super::health::probe;", true),
            ("routes/chat.rs", "use crate::{http, routes::health};", true),
            ("routes/chat/mod.rs", "use super::health;", true),
            ("routes/chat/raise.rs", "use super::super::health;", true),
            ("routes/chat/raise.rs", "use super::lower;", false),
            ("routes/chat.rs", "use utoipa_axum::routes;", false),
            ("routes/mod.rs", "chat::route", false),
        ] {
            assert_eq!(
                crossed_routes(&[(file.into(), source.into())]).len(),
                usize::from(is_fault),
                "{file}: {source}"
            );
        }
    }
}
