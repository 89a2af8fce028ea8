//! The conversations of OpenAI's Conversations API: lists of items, which responses read from and add to.

use hilt_protocol::{ApiError, ErrorKind};
use serde_json::{Value, json};

use super::transaction::{Param, Transaction};
use super::turns::{self, TurnHold};
use super::{Store, key, new_id, now};
use crate::tenants::Tenant;

/// The size charged for a conversation in addition to its metadata and items, which limits the number of empty ones.
const OVERHEAD_BYTES: i64 = 256;

/// Finds the conversation `$1` of the tenant `$2`, unless it is being dropped.
const FIND: &str = "SELECT created_at, metadata, next_ordinal FROM conversation_objects
    JOIN owned_conversations ON id = conversation_id WHERE id = $1 AND tenant = $2 AND used_at >= 0";

pub(crate) struct StoredConversation {
    pub(crate) id: String,
    /// Unix milliseconds.
    pub(crate) created_at: i64,
    /// JSON.
    pub(crate) metadata: String,
    next_ordinal: i64,
}

/// A conversation's items as they stood at some moment, without those that were added later.
pub(crate) struct ConversationEnd {
    pub(super) conversation_id: String,
    pub(super) end_ordinal: i64,
}

/// A conversation item. Its id is stored separately from its other fields, since an id that is already in use must be
/// replaced.
#[derive(Clone)]
pub(crate) struct StoredItem {
    pub(crate) id: String,
    /// The JSON of an object that has at least a `type`.
    fields: String,
}

/// A range of a conversation's items.
pub(crate) struct ItemRange<'a> {
    /// The id of the item before the first.
    pub(crate) after: Option<&'a str>,
    pub(crate) is_ascending: bool,
    pub(crate) limit: usize,
    /// The range ends early once its items exceed this size.
    pub(crate) max_bytes: usize,
}

impl StoredConversation {
    pub(crate) fn end(&self) -> ConversationEnd {
        ConversationEnd { conversation_id: self.id.clone(), end_ordinal: self.next_ordinal }
    }
}

impl StoredItem {
    pub(crate) fn new(mut item: Value) -> Self {
        let id = item.as_object_mut().and_then(|fields| fields.shift_remove("id"));
        let id = id.as_ref().and_then(Value::as_str).filter(|id| hilt_protocol::is_id(id));
        Self { id: id.map_or_else(|| new_id("item"), str::to_owned), fields: item.to_string() }
    }

    /// The whole item.
    pub(crate) fn json(&self) -> String {
        format!("{{\"id\":{},{}", json!(self.id), &self.fields[1..])
    }

    pub(crate) fn size(&self) -> usize {
        self.id.len() + self.fields.len()
    }
}

pub(super) fn not_found(id: &str) -> ApiError {
    ApiError::new(ErrorKind::NotFound, format!("no conversation `{id}` is stored"))
}

fn no_item(id: &str) -> ApiError {
    ApiError::new(ErrorKind::NotFound, format!("the conversation has no item `{id}`"))
}

/// Locks a tenant's conversation and marks it as used. Gives it, with its size.
async fn lock(tenant: &Tenant, id: &str, transaction: &mut Transaction) -> Result<(StoredConversation, i64), ApiError> {
    // If it is another tenant's, the caller's transaction is rolled back.
    let (_, bytes) = turns::touch("$1", key(id), transaction).await?.ok_or_else(|| not_found(id))?;
    let row = transaction.fetch_optional(FIND, &[id.into(), tenant.name().into()]).await?;
    let (created_at, metadata, next_ordinal) = row.ok_or_else(|| not_found(id))?;
    Ok((StoredConversation { id: id.into(), created_at, metadata, next_ordinal }, bytes))
}

/// Appends items to a locked conversation, and returns their ids. An item whose id is already in use gets a new one.
pub(super) async fn append(
    id: &str,
    items: &[StoredItem],
    transaction: &mut Transaction,
) -> Result<Vec<String>, ApiError> {
    let count = items.len() as i64;
    let advance = "UPDATE conversation_objects SET next_ordinal = next_ordinal + $2 WHERE conversation_id = $1
        RETURNING next_ordinal";
    let (end,): (i64,) =
        transaction.fetch_optional(advance, &[id.into(), count.into()]).await?.ok_or_else(|| not_found(id))?;

    let insert = "INSERT INTO conversation_items (conversation_id, ordinal, id, size, item) VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT (conversation_id, id) DO UPDATE SET ordinal = $2, size = $4, item = $5 WHERE conversation_items.item = ''";
    let mut ids = Vec::new();
    for (ordinal, item) in (end - count..).zip(items) {
        let size = item.size() as i64;
        let mut item_id = item.id.clone();
        loop {
            let params = [id.into(), ordinal.into(), Param::from(&item_id), size.into(), Param::from(&item.fields)];
            if transaction.execute(insert, &params).await? > 0 {
                break;
            }
            item_id = new_id("item");
        }
        ids.push(item_id);
    }
    turns::grow(id, size_of_all(items), transaction).await?;
    Ok(ids)
}

pub(super) fn size_of_all(items: &[StoredItem]) -> i64 {
    items.iter().map(StoredItem::size).sum::<usize>() as i64
}

impl Store {
    pub(crate) async fn create_conversation(
        &self,
        tenant: &Tenant,
        metadata: String,
        items: &[StoredItem],
    ) -> Result<StoredConversation, ApiError> {
        let own_bytes = OVERHEAD_BYTES + metadata.len() as i64;
        self.check_size(tenant, own_bytes + size_of_all(items))?;
        let created_at = now();
        let mut transaction = self.begin_write().await?;
        let id = turns::create(tenant, own_bytes, &mut transaction).await?;
        let insert = "INSERT INTO conversation_objects (conversation_id, created_at, next_ordinal, metadata) VALUES ($1, $2, 0, $3)";
        transaction.execute(insert, &[Param::from(&id), created_at.into(), Param::from(&metadata)]).await?;
        append(&id, items, &mut transaction).await?;
        transaction.commit().await?;
        self.count_written(own_bytes + size_of_all(items));
        Ok(StoredConversation { id, created_at, metadata, next_ordinal: items.len() as i64 })
    }

    pub(crate) async fn conversation(&self, tenant: &Tenant, id: &str) -> Result<StoredConversation, ApiError> {
        let row = self.fetch_optional(FIND, &[key(id).into(), tenant.name().into()]).await?;
        let (created_at, metadata, next_ordinal) = row.ok_or_else(|| not_found(id))?;
        Ok(StoredConversation { id: id.into(), created_at, metadata, next_ordinal })
    }

    pub(crate) async fn set_metadata(
        &self,
        tenant: &Tenant,
        id: &str,
        metadata: String,
    ) -> Result<StoredConversation, ApiError> {
        let mut transaction = self.begin_write().await?;
        let (conversation, _) = lock(tenant, id, &mut transaction).await?;
        let update = "UPDATE conversation_objects SET metadata = $2 WHERE conversation_id = $1";
        transaction.execute(update, &[id.into(), Param::from(&metadata)]).await?;
        turns::grow(id, metadata.len() as i64 - conversation.metadata.len() as i64, &mut transaction).await?;
        transaction.commit().await?;
        self.count_written(metadata.len() as i64);
        Ok(StoredConversation { metadata, ..conversation })
    }

    /// Deletes a conversation and its items. The responses that were generated in it are kept.
    pub(crate) async fn delete_conversation(&self, tenant: &Tenant, id: &str) -> Result<(), ApiError> {
        let mut transaction = self.begin_write().await?;
        lock(tenant, id, &mut transaction).await?;
        transaction.execute("UPDATE conversations SET used_at = -1 WHERE id = $1", &[id.into()]).await?;
        transaction.commit().await?;
        self.drop_condemned(id).await
    }

    /// Begins a turn that will be added to this conversation.
    pub(crate) async fn hold_conversation(
        &self,
        tenant: &Tenant,
        id: &str,
    ) -> Result<(StoredConversation, TurnHold), ApiError> {
        let mut transaction = self.begin_write().await?;
        let (conversation, bytes) = lock(tenant, id, &mut transaction).await?;
        Ok((conversation, self.hold((id.into(), bytes), transaction).await?))
    }

    /// Appends items to a conversation, and returns them with their assigned ids.
    pub(crate) async fn add_items(
        &self,
        tenant: &Tenant,
        id: &str,
        items: Vec<StoredItem>,
    ) -> Result<Vec<StoredItem>, ApiError> {
        let mut transaction = self.begin_write().await?;
        let (_, bytes) = lock(tenant, id, &mut transaction).await?;
        self.check_size(tenant, bytes + size_of_all(&items))?;
        let ids = append(id, &items, &mut transaction).await?;
        transaction.commit().await?;
        self.count_written(size_of_all(&items));
        Ok(items.into_iter().zip(ids).map(|(item, id)| StoredItem { id, ..item }).collect())
    }

    pub(crate) async fn item(&self, conversation: &StoredConversation, item_id: &str) -> Result<StoredItem, ApiError> {
        let find = "SELECT item FROM conversation_items WHERE conversation_id = $1 AND id = $2 AND item <> ''";
        let row = self.fetch_optional(find, &[Param::from(&conversation.id), key(item_id).into()]).await?;
        let (fields,) = row.ok_or_else(|| no_item(item_id))?;
        Ok(StoredItem { id: item_id.into(), fields })
    }

    /// Empties an item's row and leaves it there, since a client that deletes while it pages will give its id as the cursor. The row
    /// then counts only for the size of that id.
    pub(crate) async fn delete_item(
        &self,
        tenant: &Tenant,
        id: &str,
        item_id: &str,
    ) -> Result<StoredConversation, ApiError> {
        let mut transaction = self.begin_write().await?;
        let (conversation, _) = lock(tenant, id, &mut transaction).await?;
        let find = "SELECT size FROM conversation_items WHERE conversation_id = $1 AND id = $2 AND item <> ''";
        let found = transaction.fetch_optional(find, &[id.into(), key(item_id).into()]).await?;
        let (size,): (i64,) = found.ok_or_else(|| no_item(item_id))?;
        let size_left = item_id.len() as i64;
        let empty = "UPDATE conversation_items SET item = '', size = $3 WHERE conversation_id = $1 AND id = $2";
        transaction.execute(empty, &[id.into(), item_id.into(), size_left.into()]).await?;
        turns::grow(id, size_left - size, &mut transaction).await?;
        transaction.commit().await?;
        Ok(conversation)
    }

    /// A page of items, and whether there are more.
    pub(crate) async fn items(
        &self,
        conversation: &StoredConversation,
        range: ItemRange<'_>,
    ) -> Result<(Vec<StoredItem>, bool), ApiError> {
        let id = Param::from(&conversation.id);
        let (comparison, order, start) = if range.is_ascending { (">", "ASC", -1) } else { ("<", "DESC", i64::MAX) };
        let (start,): (i64,) = match range.after {
            None => (start,),
            Some(after) => {
                let find = "SELECT ordinal FROM conversation_items WHERE conversation_id = $1 AND id = $2";
                let found = self.fetch_optional(find, &[id, key(after).into()]).await?;
                found.ok_or_else(|| ApiError::invalid("after", "no item has this id"))?
            }
        };
        let page = |columns: &str| {
            format!(
                "SELECT {columns} FROM conversation_items WHERE conversation_id = $1 AND ordinal {comparison} $2 AND item <> ''
                ORDER BY ordinal {order} LIMIT $3"
            )
        };
        let sizes: Vec<(i64,)> =
            self.fetch_all(&page("size"), &[id, start.into(), (range.limit as i64 + 1).into()]).await?;
        let mut bytes = 0;
        let starts_within_limit = |(size,): &&(i64,)| {
            let is_within = bytes <= range.max_bytes;
            bytes += *size as usize;
            is_within
        };
        let count = sizes.iter().take(range.limit).take_while(starts_within_limit).count();
        let rows = self.fetch_all(&page("id, item"), &[id, start.into(), (count as i64).into()]).await?;
        Ok((rows.into_iter().map(|(id, fields)| StoredItem { id, fields }).collect(), sizes.len() > count))
    }

    /// The bytes that [`items_before`](Self::items_before) would load.
    pub(crate) async fn size_before(&self, end: &ConversationEnd) -> Result<usize, ApiError> {
        let sum = "SELECT CAST((SELECT COALESCE(SUM(size), 0) FROM conversation_items
                WHERE conversation_id = $1 AND ordinal < $2 AND item <> '') AS BIGINT)
            FROM conversations WHERE id = $1 AND used_at >= 0";
        let size = self.fetch_optional(sum, &[Param::from(&end.conversation_id), end.end_ordinal.into()]).await?;
        size.map(|(size,): (i64,)| size as usize).ok_or_else(|| not_found(&end.conversation_id))
    }

    pub(crate) async fn items_before(&self, end: &ConversationEnd) -> Result<Vec<StoredItem>, ApiError> {
        let find = "SELECT id, item FROM conversation_items WHERE conversation_id = $1 AND ordinal < $2 AND item <> '' ORDER BY ordinal";
        let rows = self.fetch_all(find, &[Param::from(&end.conversation_id), end.end_ordinal.into()]).await?;
        Ok(rows.into_iter().map(|(id, fields)| StoredItem { id, fields }).collect())
    }
}
