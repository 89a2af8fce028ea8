//! How the store's work grows, counted in the instructions of SQLite's virtual machine.

use std::path::PathBuf;

use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};

use super::*;
use crate::config::StoreLocation;

const SLOTS: usize = 4;

fn queue() -> BatchQueue {
    BatchQueue::named("model".into())
}

struct CountedStore {
    store: Store,
    folder: PathBuf,
    instructions: Arc<AtomicU64>,
}

impl CountedStore {
    async fn new() -> Self {
        let folder = std::env::temp_dir().join(new_id("hilt"));
        let path = folder.join("store.db");
        let day = Duration::from_secs(24 * 3600);
        let settings = StoreSettings {
            location: Some(StoreLocation::Sqlite(path.clone())),
            is_required: true,
            max_age: day,
            max_bytes: 1 << 30,
            lease: day,
            batch_expiry: day,
        };
        let mut store = Store::open(&settings).await.unwrap();

        let options = SqliteConnectOptions::new().filename(path).pragma("synchronous", "OFF");
        let pool = SqlitePoolOptions::new().max_connections(1).connect_with(options).await.unwrap();
        let instructions = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&instructions);
        pool.acquire().await.unwrap().lock_handle().await.unwrap().set_progress_handler(1, move || {
            counter.fetch_add(1, Ordering::Relaxed);
            true
        });
        store.database = Database::Sqlite { reader: pool.clone(), writer: pool, bulk: Default::default() }.into();
        Self { store, folder, instructions }
    }

    async fn create(&self, items: usize) -> Batch {
        let item = |index: usize| NewItem { custom_id: index.to_string(), params: "{}".into(), result_bytes: 100 };
        let items: Vec<_> = (0..items).map(item).collect();
        self.store.create_batch(&Tenant::unlimited(), "model", items).await.unwrap()
    }

    /// Gives the number of items.
    async fn run_all(&self) -> usize {
        let mut count = 0;
        loop {
            let items = self.store.claim("worker", &queue(), SLOTS).await.unwrap();
            if items.is_empty() {
                return count;
            }
            count += items.len();
            let result =
                |item: Item| ItemResult { item_key: item.item_key, outcome: ItemOutcome::Succeeded, json: "{}".into() };
            self.store.record(&mut items.into_iter().map(result).collect()).await.unwrap();
        }
    }
}

impl Drop for CountedStore {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}

/// Creates the batches, cancels every other one, runs the rest, and deletes them all.
async fn instructions_for(batches: usize, items: usize) -> f64 {
    let counted = CountedStore::new().await;
    let mut created = Vec::new();
    for _ in 0..batches {
        created.push(counted.create(items).await);
    }
    for batch in created.iter().step_by(2) {
        counted.store.cancel_batch(batch).await.unwrap();
    }
    assert_eq!(counted.run_all().await, batches / 2 * items);
    for batch in &created {
        counted.store.delete_batch(batch).await.unwrap();
    }
    counted.instructions.load(Ordering::Relaxed) as f64
}

#[tokio::test]
async fn work_grows_linearly_with_the_number_of_open_batches() {
    let ratio = instructions_for(200, 1).await / instructions_for(50, 1).await;
    assert!((3.8..4.2).contains(&ratio), "{ratio}");
}

#[tokio::test]
async fn work_grows_linearly_with_the_items_of_a_batch() {
    let ratio = instructions_for(2, 1000).await / instructions_for(2, 250).await;
    assert!((3.8..4.2).contains(&ratio), "{ratio}");
}

#[tokio::test]
async fn a_page_of_results_is_bounded_in_bytes() {
    let counted = CountedStore::new().await;
    let batch = counted.create(8).await;
    let json = "1".repeat(chunk::MAX_BYTES as usize / 2);
    let result =
        |item: Item| ItemResult { item_key: item.item_key, outcome: ItemOutcome::Succeeded, json: json.clone() };
    let items = counted.store.claim("worker", &queue(), 8).await.unwrap();
    counted.store.record(&mut items.into_iter().map(result).collect()).await.unwrap();
    assert_eq!(counted.store.results(&batch.id, 0).await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_worker_whose_lease_has_run_out_does_not_take_its_own_items_again() {
    let counted = CountedStore::new().await;
    let store = &counted.store;
    counted.create(2).await;
    assert_eq!(store.claim("slow", &queue(), SLOTS).await.unwrap().len(), 2);
    store.execute("UPDATE workers SET alive_until = 0", &[]).await.unwrap();
    assert_eq!(store.claim("slow", &queue(), SLOTS).await.unwrap().len(), 0);
    assert_eq!(store.claim("other", &queue(), SLOTS).await.unwrap().len(), 2);
}
