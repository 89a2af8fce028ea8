//! The names of GGUF files. The parts of a split model are named `NAME-00001-of-00003.gguf` and so on.

const EXTENSION: &str = ".gguf";
const PART_DIGITS: usize = 5;

/// The names of all the parts in order, given that of any part. A file that is not a part gives its own name.
pub fn split_names(file_name: &str) -> Vec<String> {
    let Some((model, count)) = strip_extension(file_name).and_then(parse_part) else { return vec![file_name.into()] };
    let extension = &file_name[file_name.len() - EXTENSION.len()..];
    (1..=count).map(|number| format!("{model}-{number:05}-of-{count:05}{extension}")).collect()
}

/// The name without `.gguf`, which may be in either case. A name that does not end so gives `None`.
pub fn strip_extension(file_name: &str) -> Option<&str> {
    let (stem, extension) = file_name.split_at_checked(file_name.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then_some(stem)
}

/// What the parts' names have in common. `stem` is a name without its extension.
pub fn strip_part_suffix(stem: &str) -> &str {
    parse_part(stem).map_or(stem, |(model, _)| model)
}

/// Gives the `NAME` and the number of parts in `NAME-00001-of-00003`.
fn parse_part(stem: &str) -> Option<(&str, usize)> {
    let parse = |digits: &str| {
        let is_well_formed = digits.len() == PART_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<usize>().ok().filter(|_| is_well_formed)
    };
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (model, number) = rest.rsplit_once('-')?;
    let count = parse(count)?;
    (1..=count).contains(&parse(number)?).then_some((model, count))
}
