//! Every flag, route and metric of a release is still there.
//!
//! A release's own tests compare whole listings, so they fail once anything is added. Today's snapshots are kept true by
//! today's tests, and here they are compared with the release's.

use std::collections::BTreeSet;
use std::path::Path;

use super::releases;

/// The entries of a snapshot in `folder`.
fn entries(folder: &Path, snapshot: &str, entry: fn(&[&str]) -> Option<String>) -> BTreeSet<String> {
    let text = std::fs::read_to_string(folder.join(format!("server__{snapshot}.snap"))).unwrap();
    let (_header, listing) = text.split_once("\n---\n").unwrap();
    listing.lines().filter_map(|line| entry(&line.split_whitespace().collect::<Vec<_>>())).collect()
}

fn flag(words: &[&str]) -> Option<String> {
    words.iter().take(2).find(|word| word.starts_with("--")).map(ToString::to_string)
}

/// A route's method and path, or a metric's name and type.
fn first_two_words(words: &[&str]) -> Option<String> {
    Some(words.get(..2)?.join(" "))
}

#[test]
fn no_released_flag_route_or_metric_is_gone() {
    let todays_folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/snapshots");
    for release in releases() {
        for (snapshot, entry) in [
            ("command_line__help", flag as fn(&[&str]) -> _),
            ("routes__table", first_two_words),
            ("metrics__types", first_two_words),
        ] {
            let released = entries(&release, snapshot, entry);
            let today = entries(&todays_folder, snapshot, entry);
            let gone: Vec<_> = released.difference(&today).collect();
            assert!(released.len() > 10 && gone.is_empty(), "{snapshot} of {}: {gone:?}", release.display());
        }
    }
}
