//! The events of background responses that are streamed, from which any replica can resume a stream.

use hilt_protocol::ApiError;

use super::response_key::ResponseKey;
use super::responses::{not_found, touch};
use super::transaction::Param;
use super::{Store, turns};

/// The rows that one read gives.
const PAGE_ROWS: i64 = 64;

/// Consecutive events that are stored in one row.
pub(crate) struct StoredEvents {
    pub(crate) first_sequence: i64,
    pub(crate) last_sequence: i64,
    /// One line for each event.
    pub(crate) lines: String,
}

pub(crate) enum EventsStored {
    Yes,
    /// The response has been deleted.
    Gone,
    /// Another server has stored events with these sequence numbers, so it has taken over the response.
    Taken,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RunState {
    RunningHere,
    /// The response is running on another server, or waiting for one to take it over.
    RunningElsewhere,
    Ended,
}

impl From<(i64, i64, String)> for StoredEvents {
    fn from((first_sequence, last_sequence, lines): (i64, i64, String)) -> Self {
        Self { first_sequence, last_sequence, lines }
    }
}

impl Store {
    pub(crate) async fn append_events(
        &self,
        key: &ResponseKey,
        events: &StoredEvents,
    ) -> Result<EventsStored, ApiError> {
        let mut transaction = self.begin_write().await?;
        let Some((conversation_id, _)) = touch(key, &mut transaction).await? else { return Ok(EventsStored::Gone) };
        let insert =
            "INSERT INTO response_events (response_id, first_sequence, last_sequence, events) VALUES ($1, $2, $3, $4)
            ON CONFLICT (response_id, first_sequence) DO NOTHING";
        let params =
            [key.into(), events.first_sequence.into(), events.last_sequence.into(), Param::from(&events.lines)];
        if transaction.execute(insert, &params).await? == 0 {
            return Ok(EventsStored::Taken);
        }
        let bytes = events.lines.len() as i64;
        turns::grow(&conversation_id, bytes, &mut transaction).await?;
        transaction.commit().await?;
        self.count_written(bytes);
        Ok(EventsStored::Yes)
    }

    /// The first page of rows with events after `sequence`. The first row may also contain earlier events.
    pub(crate) async fn events_after(&self, key: &ResponseKey, sequence: i64) -> Result<Vec<StoredEvents>, ApiError> {
        let find = "SELECT first_sequence, last_sequence, events FROM response_events
            WHERE response_id = $1 AND last_sequence > $2 ORDER BY last_sequence LIMIT $3";
        let rows: Vec<(i64, i64, String)> =
            self.fetch_all(find, &[key.into(), sequence.into(), PAGE_ROWS.into()]).await?;
        Ok(rows.into_iter().map(StoredEvents::from).collect())
    }

    /// `None` if the response has no stored events.
    pub(crate) async fn last_events(&self, key: &ResponseKey) -> Result<Option<StoredEvents>, ApiError> {
        let find = "SELECT first_sequence, last_sequence, events FROM response_events
            WHERE response_id = $1 ORDER BY last_sequence DESC LIMIT 1";
        Ok(self.fetch_optional::<(i64, i64, String)>(find, &[key.into()]).await?.map(StoredEvents::from))
    }

    pub(crate) async fn run_state(&self, key: &ResponseKey) -> Result<RunState, ApiError> {
        let row = self.fetch_optional("SELECT leased_until FROM responses WHERE id = $1", &[key.into()]).await?;
        let (leased_until,): (Option<i64>,) = row.ok_or_else(|| not_found(key))?;
        Ok(match leased_until {
            None => RunState::Ended,
            Some(_) if self.leases.is_kept(&key.stored) => RunState::RunningHere,
            Some(_) => RunState::RunningElsewhere,
        })
    }
}
