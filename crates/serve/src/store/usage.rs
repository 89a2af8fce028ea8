//! The tokens that each tenant has used, by day and model.

use std::time::Duration;

use chrono::NaiveDate;
use hilt_protocol::ApiError;
use hilt_protocol::usage::DailyUsage;

use super::Store;
use super::transaction::Param;
use crate::telemetry::{UsageKey, UsageLedger, UsageTotals};

/// A server that is killed loses the usage of this much time.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

const ADD: &str = "INSERT INTO daily_usage
        (tenant, day, model, requests, input_tokens, cached_tokens, output_tokens, reasoning_tokens)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (tenant, day, model) DO UPDATE SET requests = daily_usage.requests + $4,
        input_tokens = daily_usage.input_tokens + $5, cached_tokens = daily_usage.cached_tokens + $6,
        output_tokens = daily_usage.output_tokens + $7, reasoning_tokens = daily_usage.reasoning_tokens + $8";

/// Usage that has been taken from the ledger. Whatever has not been saved goes back when this is dropped.
struct Unsaved<'a> {
    ledger: &'a UsageLedger,
    entries: Vec<(UsageKey, UsageTotals)>,
}

impl Drop for Unsaved<'_> {
    fn drop(&mut self) {
        for (key, totals) in self.entries.drain(..) {
            self.ledger.add(key, totals);
        }
    }
}

impl Store {
    /// Saves usage periodically. Never returns.
    pub(super) async fn save_usage_regularly(&self, ledger: &UsageLedger) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            if let Err(error) = self.save_usage(ledger).await {
                tracing::debug!("usage was not saved, and waits in memory: {error}");
            }
        }
    }

    /// Moves what the ledger has to the database, if that is open.
    pub(crate) async fn save_usage(&self, ledger: &UsageLedger) -> Result<(), ApiError> {
        let _saving = self.saving_usage.lock().await;
        // The entries are in key order, so that all replicas lock the rows in the same order.
        let mut unsaved = Unsaved { ledger, entries: ledger.take().into_iter().collect() };
        if unsaved.entries.is_empty() || !self.is_open() {
            return Ok(());
        }
        let mut transaction = self.begin_write().await?;
        for (UsageKey { tenant, day, model }, UsageTotals { requests, tokens }) in &unsaved.entries {
            let day = day.to_string();
            let counts = [
                *requests,
                tokens.prompt_tokens,
                tokens.cached_tokens,
                tokens.completion_tokens,
                tokens.reasoning_tokens,
            ];
            let mut params = vec![Param::from(tenant), Param::from(&day), Param::from(model)];
            params.extend(counts.map(|count| Param::from(count as i64)));
            transaction.execute(ADD, &params).await?;
        }
        // A commit completes even if this future is dropped, so the usage returns to the ledger only if the commit
        // fails.
        let entries = std::mem::take(&mut unsaved.entries);
        transaction.commit().await.inspect_err(|_| unsaved.entries = entries)
    }

    /// The usage from the first of these days to the last: of one tenant, or else of all.
    pub(crate) async fn usage(&self, tenant: Option<&str>, days: [NaiveDate; 2]) -> Result<Vec<DailyUsage>, ApiError> {
        let [first, last] = days.map(|day| day.to_string());
        let mut params = vec![Param::from(&first), Param::from(&last)];
        params.extend(tenant.map(Param::from));
        let of_tenant = if tenant.is_some() { "AND tenant = $3" } else { "" };
        let find = format!(
            "SELECT tenant, day, model, requests, input_tokens, cached_tokens, output_tokens, reasoning_tokens
            FROM daily_usage WHERE day BETWEEN $1 AND $2 {of_tenant} ORDER BY tenant, day, model"
        );
        let rows = self.fetch_all(&find, &params).await?;
        let to_usage =
            |(tenant, date, model, requests, input_tokens, cached_tokens, output_tokens, reasoning_tokens)| {
                DailyUsage {
                    tenant,
                    date,
                    model,
                    requests,
                    input_tokens,
                    cached_tokens,
                    output_tokens,
                    reasoning_tokens,
                }
            };
        Ok(rows.into_iter().map(to_usage).collect())
    }
}
