//! Keeps the tiles of recent images, up to a number of bytes.

use std::sync::Arc;

use hashlink::LruCache;
use hilt_executor::Pixels;

use super::layout::Layout;

/// The SHA-256 of an image file, and the layout that it was processed with.
pub(super) type Key = ([u8; 32], Layout);

pub(super) struct TileCache {
    entries: LruCache<Key, Vec<Arc<Pixels>>>,
    bytes: usize,
    max_bytes: usize,
}

impl TileCache {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { entries: LruCache::new_unbounded(), bytes: 0, max_bytes }
    }

    pub(super) fn get(&mut self, key: &Key) -> Option<Vec<Arc<Pixels>>> {
        self.entries.get(key).cloned()
    }

    /// Inserts an image's tiles, evicting the least recently used entries to make room.
    pub(super) fn insert(&mut self, key: Key, tiles: Vec<Arc<Pixels>>) {
        if bytes_of(&tiles) > self.max_bytes {
            return;
        }
        self.bytes += bytes_of(&tiles);
        if let Some(replaced) = self.entries.insert(key, tiles) {
            self.bytes -= bytes_of(&replaced);
        }
        while self.bytes > self.max_bytes
            && let Some((_, evicted)) = self.entries.remove_lru()
        {
            self.bytes -= bytes_of(&evicted);
        }
    }
}

fn bytes_of(tiles: &[Arc<Pixels>]) -> usize {
    tiles.iter().map(|tile| tile.rgb().len()).sum()
}

#[cfg(test)]
mod tests {
    use hilt_executor::Normalization;

    use super::*;
    use crate::images::layout::Size;

    #[test]
    fn the_least_recently_used_go_first_and_one_that_is_too_large_evicts_nothing() {
        let key = |file: u8| ([file; 32], Layout::whole(Size::square(1), 1, String::new()));
        let normalization = Normalization { scale: [1.0; 3], offset: [0.0; 3] };
        let tiles = |width: usize| vec![Arc::new(Pixels::new(width, 1, vec![0; 3 * width], normalization).unwrap())];
        let mut cache = TileCache::new(6);
        for file in [1, 2, 2, 1, 3] {
            cache.insert(key(file), tiles(1));
        }
        cache.insert(key(4), tiles(3));
        assert_eq!([1, 2, 3, 4].map(|file| cache.get(&key(file)).is_some()), [true, false, true, false]);
    }
}
