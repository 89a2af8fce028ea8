//! The folders that a request's `lora_path` may name: those of `lora_config.lora_dir`, and any below them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};

/// Absolute paths of the allowed folders, both as the operator wrote them and with symlinks resolved.
pub(super) struct AllowedFolders(Vec<PathBuf>);

impl AllowedFolders {
    pub(super) fn new(folders: &[String]) -> anyhow::Result<Self> {
        let mut spellings = Vec::new();
        for folder in folders.iter().map(Path::new) {
            let resolved =
                folder.canonicalize().with_context(|| format!("lora_config.lora_dir: {}", folder.display()))?;
            ensure!(resolved.is_dir(), "lora_config.lora_dir: {} is not a folder", folder.display());
            // After a symlink, `..` resolves differently from its lexical meaning.
            spellings
                .extend(without_dots(folder).filter(|plain| plain.canonicalize().is_ok_and(|real| real == resolved)));
            spellings.push(resolved);
        }
        Ok(Self(spellings))
    }

    /// Returns the folder with symlinks resolved, if it is allowed and exists. This may block.
    ///
    /// The file system is queried only if the path is lexically inside an allowed folder. So the result reveals nothing
    /// about any other path, even one that the given path traverses.
    pub(super) fn resolve(&self, path: &str) -> Option<PathBuf> {
        let is_allowed = |path: &PathBuf| self.0.iter().any(|folder| path.starts_with(folder));
        let spelled = without_dots(Path::new(path)).filter(is_allowed)?;
        spelled.canonicalize().ok().filter(is_allowed)
    }
}

/// Makes a path absolute and resolves each `..` lexically.
fn without_dots(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in std::path::absolute(path).ok()?.components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            component => plain.push(component),
        }
    }
    Some(plain)
}
