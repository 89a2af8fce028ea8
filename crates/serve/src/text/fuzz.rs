//! What must hold of stop matching.

use super::StopMatcher;

/// However a text is cut up, what is shown is the text up to the first stop string that is completed.
pub fn stop_strings(input: &[u8]) {
    let Some((&mode, input)) = input.split_first() else { return };
    let spelled: String = input.iter().map(|byte| ['a', 'b', 'é', '🦀', '|'][usize::from(byte % 5)]).collect();
    let words: Vec<String> = spelled.split('|').map(Into::into).collect();
    let (stops, pieces) = words.split_at(words.len().min(1 + usize::from(mode % 3)));
    let (stops, keep_stop) = (Vec::from_iter(stops.iter().filter(|stop| !stop.is_empty()).cloned()), mode & 1 == 1);

    let text = pieces.concat();
    let cut = (0..=text.len()).filter_map(|end| text.get(..end)).find_map(|prefix| {
        let before = stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min()?;
        Some(if keep_stop { prefix } else { before })
    });

    let (mut matcher, mut shown) = (StopMatcher::new(stops.clone().into(), keep_stop), String::new());
    let is_stopped = pieces.iter().any(|piece| {
        let (safe, stop) = matcher.push(piece, true);
        shown += &safe;
        stop.is_some()
    });
    shown += &matcher.flush();
    assert_eq!((shown.as_str(), is_stopped), (cut.unwrap_or(&text), cut.is_some()), "{stops:?} in {pieces:?}");
}
