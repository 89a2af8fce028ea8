//! The folders that a request's `lora_path` may name: those of `lora_config.lora_dir`, and any below them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};

/// Each is here as the operator spelled it, and with its links resolved. All are absolute.
pub(super) struct AllowedFolders(Vec<PathBuf>);

impl AllowedFolders {
    pub(super) fn new(folders: &[String]) -> anyhow::Result<Self> {
        let mut spellings = Vec::new();
        for folder in folders.iter().map(Path::new) {
            let resolved =
                folder.canonicalize().with_context(|| format!("lora_config.lora_dir: {}", folder.display()))?;
            ensure!(resolved.is_dir(), "lora_config.lora_dir: {} is not a folder", folder.display());
            // After a link, `..` leads elsewhere than its spelling says.
            spellings
                .extend(without_dots(folder).filter(|plain| plain.canonicalize().is_ok_and(|real| real == resolved)));
            spellings.push(resolved);
        }
        Ok(Self(spellings))
    }

    /// The folder with its links resolved, if it is allowed and exists. This may block.
    ///
    /// The file system is asked only about a path that is spelled as an allowed one. So the answer shows nothing about any other
    /// path, not even about one that the spelling passes through.
    pub(super) fn resolve(&self, path: &str) -> Option<PathBuf> {
        let is_allowed = |path: &PathBuf| self.0.iter().any(|folder| path.starts_with(folder));
        let spelled = without_dots(Path::new(path)).filter(is_allowed)?;
        spelled.canonicalize().ok().filter(is_allowed)
    }
}

/// The absolute path, in which each `..` has taken away the component before it.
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
