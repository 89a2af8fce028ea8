//! Works out what each file of a crate imports from the rest of that crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use walkdir::WalkDir;

use super::paths::{self, WrittenPath};

/// Stands for `lib.rs` or `main.rs`, which counts as one more module for the items that it defines itself.
pub(super) const ROOT: &str = "crate";

pub(super) struct SourceFile {
    /// Relative to the crate's `src`.
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl SourceFile {
    /// Reads every Rust file under `folder`. Following `mod` declarations would miss those that a macro writes.
    pub(super) fn read_all(folder: &Path) -> anyhow::Result<Vec<Self>> {
        let has_library = folder.join("lib.rs").exists();
        let mut files = Vec::new();
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let entry = entry?;
            let path = entry.path().strip_prefix(folder)?;
            let is_rust = path.extension().is_some_and(|extension| extension == "rs");
            let is_separate_crate = has_library && path == Path::new("main.rs");
            if is_rust && !is_separate_crate {
                files.push(Self { path: path.into(), text: std::fs::read_to_string(entry.path())? });
            }
        }
        Ok(files)
    }

    /// `a/b.rs` and `a/b/mod.rs` are both `[a, b]`. The root is empty.
    pub(super) fn module(&self) -> Vec<String> {
        let mut module: Vec<_> = self.path.with_extension("").iter().map(|name| name.display().to_string()).collect();
        if module == ["lib"] || module == ["main"] || self.path.ends_with("mod.rs") {
            module.pop();
        }
        module
    }

    fn paths(&self) -> anyhow::Result<Vec<WrittenPath>> {
        let syntax = syn::parse_file(&self.text).with_context(|| format!("{} does not parse", self.path.display()))?;
        Ok(paths::in_file(&syntax))
    }
}

/// One mention of an item of the same crate.
pub(super) struct Import {
    file: PathBuf,
    line: usize,
    written: String,
    /// The module of the file that mentions it.
    pub(super) from: Vec<String>,
    /// The item's path from the crate's root. It is empty if the root defines the item.
    pub(super) to: Vec<String>,
    /// Whether the import is inside a module called `tests`.
    pub(super) is_in_tests: bool,
}

impl fmt::Display for Import {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{} imports `{}`", self.file.display(), self.line, self.written)
    }
}

/// The top-level module that a path from the crate's root lies in.
pub(super) fn top_level(path: &[String]) -> &str {
    path.first().map_or(ROOT, String::as_str)
}

pub(super) fn find(files: &[SourceFile]) -> anyhow::Result<Vec<Import>> {
    let root = RootScope::of(files)?;
    let mut imports = Vec::new();
    for file in files {
        let module = file.module();
        for path in file.paths()? {
            // A `use` in the root only re-exports a name. The import is attributed to the module that uses that name.
            if module.is_empty() && path.binds.is_some() {
                continue;
            }
            let Some(absolute) = root.absolute(&module, &path) else { continue };
            let Some(to) = root.definition(&absolute) else { continue };
            let written = path.segments.join("::");
            let is_in_tests = module.iter().chain(&path.inline_modules).any(|name| name == "tests");
            let from = module.clone();
            let import = Import { file: file.path.clone(), line: path.line, written, from, to, is_in_tests };
            let is_whole_root = absolute.is_empty() || absolute == ["*"];
            ensure!(module.is_empty() || !is_whole_root, "{import}, which hides what it uses; name the items");
            imports.push(import);
        }
    }
    Ok(imports)
}

/// The names that can follow `crate::`.
struct RootScope {
    modules: BTreeSet<String>,
    /// The path behind each name that the root brings in with `use`, without any leading `crate` or `self`.
    aliases: BTreeMap<String, Vec<String>>,
}

impl RootScope {
    fn of(files: &[SourceFile]) -> anyhow::Result<Self> {
        let modules = files.iter().filter_map(|file| file.module().into_iter().next()).collect();
        let root = files.iter().find(|file| file.module().is_empty()).context("there is no lib.rs or main.rs")?;
        let mut aliases = BTreeMap::new();
        for path in root.paths()? {
            if !path.inline_modules.is_empty() {
                continue;
            }
            let is_glob = path.segments.last().is_some_and(|last| last == "*");
            ensure!(!is_glob, "{}:{} has a glob import; name the items", root.path.display(), path.line);
            if let Some(name) = path.binds {
                let target = path.segments.into_iter().skip_while(|name| name == "crate" || name == "self");
                aliases.insert(name, target.collect());
            }
        }
        Ok(Self { modules, aliases })
    }

    /// The path as it would be written after `crate::`.
    ///
    /// Outside the root, a path that starts with a plain name gives `None`: that name is local, or another crate's, or
    /// was brought in by a `use` that is itself an import.
    fn absolute(&self, module: &[String], path: &WrittenPath) -> Option<Vec<String>> {
        let first = path.segments.first()?;
        let is_lone_word = path.segments.len() == 1 && path.binds.is_none();
        let is_anchored = ["crate", "super", "self"].contains(&first.as_str()) && !is_lone_word;
        if !is_anchored {
            let is_known = self.aliases.contains_key(first) || (self.modules.contains(first) && !is_lone_word);
            return (module.is_empty() && is_known).then(|| path.segments.clone());
        }
        let mut absolute = [module, &path.inline_modules].concat();
        for segment in &path.segments {
            match segment.as_str() {
                "crate" => absolute.clear(),
                "super" => _ = absolute.pop(),
                "self" => {}
                _ => absolute.push(segment.clone()),
            }
        }
        Some(absolute)
    }

    /// Follows a path through the root's re-exports. It gives `None` for an item of another crate.
    fn definition(&self, absolute: &[String]) -> Option<Vec<String>> {
        let name = top_level(absolute);
        if self.modules.contains(name) {
            return Some(absolute.to_vec());
        }
        match self.aliases.get(name) {
            Some(target) if self.modules.contains(top_level(target)) => Some([target, &absolute[1..]].concat()),
            Some(_) => None,
            None => Some(Vec::new()),
        }
    }
}

/// A crate made of these paths and texts.
#[cfg(test)]
pub(super) fn example_crate(files: &[(&str, &str)]) -> Vec<SourceFile> {
    files.iter().map(|&(path, text)| SourceFile { path: path.into(), text: text.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the file imports from outside `a`, as paths from the root.
    fn imports_of(path: &str, text: &str) -> anyhow::Result<Vec<String>> {
        let root = "pub use self::b::{Item, inner::Other as Renamed}; pub use other_crate::Foreign; fn helper() {}";
        let imports = find(&example_crate(&[("lib.rs", root), ("b.rs", ""), (path, text)]))?;
        Ok(imports.iter().filter(|import| top_level(&import.to) != "a").map(|import| import.to.join("::")).collect())
    }

    #[test]
    fn every_way_to_write_an_import_is_seen() {
        for (path, text, expected) in [
            ("a.rs", "use crate::{b::{self, X}, a::Y};", &["b", "b::X"][..]),
            ("a.rs", "use super::b::*;", &["b::*"]),
            ("a/mod.rs", "pub use super::b::X as Y;", &["b::X"]),
            ("a/undeclared/file.rs", "use super::super::super::b;", &["b"]),
            ("a.rs", "mod tests { use super::*; use super::super::b::X; }", &["b::X"]),
            ("a.rs", "fn f(x: Vec<crate::b::X>) { super::b::g() }", &["b::X", "b::g"]),
            ("a.rs", "fn f() { assert!(g(vec![crate::b::h::<u8>()])) }", &["b::h"]),
            ("a.rs", "macro_rules! m { () => { use $crate::{b::X, Item}; } }", &["b::X", "b::Item"]),
            ("a.rs", "#[serde(with = \"crate::b::codec\")] struct S;", &["b::codec"]),
            ("a.rs", "use crate::Item; fn f() { crate::Renamed::new() }", &["b::Item", "b::inner::Other::new"]),
            ("a.rs", "use crate::helper;", &[""]),
        ] {
            assert_eq!(imports_of(path, text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_is_not_an_import_is_ignored() {
        for text in [
            "/// See [`crate::b::X`].\nstruct S;",
            "m! { /// See [`crate::b::X`].\n pub(crate) struct S; }",
            "const TEXT: &str = \"crate::b::X\";",
            "pub(super) fn f(b: u8) { b::g(self) }",
            "use crate::Foreign;",
        ] {
            assert_eq!(imports_of("a.rs", text).unwrap(), [""; 0], "{text}");
        }
    }

    #[test]
    fn an_import_that_cannot_be_followed_is_refused() {
        for text in ["use super::*;", "use crate as root;"] {
            let error = imports_of("a.rs", text).unwrap_err().to_string();
            assert!(error.starts_with("a.rs:1 imports"), "{error}");
        }
        let error = find(&example_crate(&[("lib.rs", "pub use a::*;"), ("a.rs", "")])).err().unwrap();
        assert_eq!(error.to_string(), "lib.rs:1 has a glob import; name the items");
    }
}
