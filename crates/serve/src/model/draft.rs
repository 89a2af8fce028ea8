//! Checks that a draft model's tokenizer matches the target model's.

use std::path::Path;

use anyhow::bail;

use super::source::ModelSource;
use crate::config::Settings;
use crate::hub::ModelFiles;
use crate::text::Tokenizer;

/// The settings, with the name of the draft model or of the Eagle3 head replaced by where its files are.
pub(crate) fn with_draft_model(mut settings: Settings, files: &ModelFiles) -> anyhow::Result<Settings> {
    for head in [&mut settings.engine.draft_head, &mut settings.gpu_engine.draft_head].into_iter().flatten() {
        head.eagle3_path.clone_from(&files.draft_path);
    }
    let (Some(path), Some(draft)) = (&files.draft_path, &settings.engine.draft_model) else { return Ok(settings) };
    if let Some(difference) = first_difference(&tokenizer_in(&files.tokenizer_path)?, &tokenizer_in(path)?) {
        bail!("the draft model {} has another tokenizer than {}: {difference}", draft.path.display(), files.name);
    }
    for draft in [&mut settings.engine.draft_model, &mut settings.gpu_engine.draft_model].into_iter().flatten() {
        draft.path.clone_from(path);
    }
    Ok(settings)
}

fn tokenizer_in(path: &Path) -> anyhow::Result<Tokenizer> {
    Ok(ModelSource::open(path)?.tokenizer(&[])?.tokenizer)
}

/// Describes the first difference between two vocabularies. Models of one family may name their spare control tokens
/// differently or add a few at the end. That is allowed, since a wrong draft of such a token only wastes one batch row.
fn first_difference(model: &Tokenizer, draft: &Tokenizer) -> Option<String> {
    const MAX_ADDED_TOKENS: usize = 1024;
    let [model, draft] = [model.vocabulary(), draft.vocabulary()];
    let differs = |&id: &u32| model.bytes(id) != draft.bytes(id) && !(model.is_control(id) && draft.is_control(id));
    if let Some(id) = (0..model.len().min(draft.len()) as u32).find(differs) {
        let [own, theirs] = [model, draft].map(|vocabulary| String::from_utf8_lossy(vocabulary.bytes(id)));
        return Some(format!("its token {id} is {theirs:?}, and the model's is {own:?}"));
    }
    let are_sizes_far_apart = model.len().abs_diff(draft.len()) > MAX_ADDED_TOKENS;
    are_sizes_far_apart.then(|| format!("it has {} tokens, and the model has {}", draft.len(), model.len()))
}
