//! Limits on how much one transaction reads or writes, so that large operations never hold locks or memory for long.

pub(super) const MAX_ROWS: usize = 250;
pub(super) const MAX_BYTES: i64 = 1 << 20;

/// How many of the rows with these sizes make up the next chunk. A row above the limit is a chunk by itself.
pub(super) fn len(sizes: impl IntoIterator<Item = i64>) -> usize {
    let mut rows = 0;
    let mut bytes = 0;
    for size in sizes.into_iter().take(MAX_ROWS) {
        bytes += size;
        if rows > 0 && bytes > MAX_BYTES {
            break;
        }
        rows += 1;
    }
    rows
}

/// The first chunk of some rows, which are each a key and a size.
pub(super) fn first<K>(mut rows: Vec<(K, i64)>) -> Vec<(K, i64)> {
    rows.truncate(len(rows.iter().map(|(_, size)| *size)));
    rows
}

/// `count` placeholders for an `IN` list, numbered from `first`.
pub(super) fn placeholders(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_is_bounded_in_rows_and_in_bytes_and_always_makes_progress() {
        assert_eq!(len([]), 0);
        assert_eq!(len([1; 1000]), MAX_ROWS);
        assert_eq!(len([MAX_BYTES / 4; 9]), 4);
        assert_eq!(len([MAX_BYTES * 9, 1]), 1);
        assert_eq!(len([1, MAX_BYTES * 9]), 1);
    }
}
