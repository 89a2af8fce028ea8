//! The rules of `docs/architecture.md` that the compiler cannot enforce.

mod cycles;
mod imports;
mod kernels;
mod paths;
mod serve;

use std::path::Path;

use anyhow::{Context, ensure};
use serde::Deserialize;

use self::cycles::Scope;
use self::imports::SourceFile;
use crate::process::{cargo, workspace};

/// Which crate may depend on which, even for tests.
const EDGES: &[(&str, &str)] = &[
    ("hilt-serve", "hilt-harmony"),
    ("hilt-harmony", "hilt-protocol"),
    ("hilt-serve", "hilt-protocol"),
    ("hilt-serve", "hilt-executor"),
    ("hilt-executor", "hilt-kernels"),
];
/// These may depend on any crate.
const TOOLS: [&str; 2] = ["hilt-testkit", "xtask"];

/// The part of `cargo metadata`'s output that the rules need.
#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: String,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// Set only for a dependency on a crate in this workspace.
    path: Option<String>,
}

pub(crate) fn check() -> anyhow::Result<()> {
    let output = cargo(&["metadata", "--no-deps", "--format-version", "1"]).output()?;
    let metadata: Metadata = serde_json::from_slice(&output.stdout).context("cargo metadata failed")?;

    let mut faults = Vec::new();
    for package in &metadata.packages {
        faults.extend(forbidden_dependencies(package));

        let folder = Path::new(&package.manifest_path).with_file_name("src");
        let files = SourceFile::read_all(&folder)?;
        let imports = imports::find(&files).with_context(|| format!("could not check {}", folder.display()))?;
        // The simulator has cycles below its top level.
        let scope = if package.name == "hilt-cuda-sim" { Scope::TopLevel } else { Scope::EveryDepth };
        let mut faults_in_source = cycles::check(&imports, scope);
        match package.name.as_str() {
            "hilt-serve" => faults_in_source.extend(serve::check(&files, &imports)),
            "hilt-kernels" => faults_in_source.extend(kernels::check(&imports)),
            _ => {}
        }
        let folder = folder.strip_prefix(workspace()).unwrap_or(&folder);
        faults.extend(faults_in_source.iter().map(|fault| format!("{}: {fault}", folder.display())));
    }
    ensure!(faults.is_empty(), "the layering is broken:\n  {}", faults.join("\n  "));
    Ok(())
}

fn forbidden_dependencies(package: &Package) -> Vec<String> {
    let from = package.name.as_str();
    let mut faults = Vec::new();
    for dependency in &package.dependencies {
        let to = dependency.name.as_str();
        if dependency.path.is_some() && !TOOLS.contains(&from) && !EDGES.contains(&(from, to)) {
            faults.push(format!("{from} may not depend on {to}"));
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_forbidden_dependency_is_found() {
        let faults_of = |name: &str| {
            let dependencies = json!([
                {"name": "hilt-executor", "path": "crates"},
                {"name": "hilt-testkit", "path": "crates"},
                {"name": "axum"},
            ]);
            let package = json!({"name": name, "manifest_path": "Cargo.toml", "dependencies": dependencies});
            forbidden_dependencies(&serde_json::from_value(package).unwrap())
        };
        assert_eq!(faults_of("hilt-serve"), ["hilt-serve may not depend on hilt-testkit"]);
        assert!(faults_of("xtask").is_empty());
    }
}
