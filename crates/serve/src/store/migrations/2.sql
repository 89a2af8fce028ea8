-- This only adds tables and an index, so a server of format 1 that is already running can work on beside newer ones.
-- Even a new column would break the statements that it has prepared on SQLite.

-- A turn that is being generated. Until its lease ends, the conversation that it continues is not dropped.
CREATE TABLE running_turns (
    id TEXT PRIMARY KEY,
    conversation_id TEXT NOT NULL,
    leased_until BIGINT NOT NULL
);

-- A batch that is being written or deleted. Clients and workers cannot see it, and a sweep removes it after `purge_at`.
CREATE TABLE hidden_batches (
    batch_id TEXT PRIMARY KEY REFERENCES batches (id) ON DELETE CASCADE,
    purge_at BIGINT NOT NULL
);

-- The room that is set aside for a batch, from its creation until its results have been read.
CREATE TABLE batch_reservations (
    batch_id TEXT PRIMARY KEY REFERENCES batches (id) ON DELETE CASCADE,
    size BIGINT NOT NULL
);

-- One row: the sum of the reservations, so that admitting a batch does not have to read all the others.
CREATE TABLE batch_quota (
    reserved BIGINT NOT NULL
);

CREATE INDEX batches_runnable ON batches (model, created_at, id) WHERE ended_at IS NULL AND canceled_at IS NULL;

-- Format 1 went on counting the params of items that were canceled or had expired.
UPDATE batches SET size = (
    SELECT COALESCE(SUM(octet_length(custom_id) + COALESCE(octet_length(result), octet_length(params))), 0)
    FROM batch_items WHERE batch_id = batches.id
) WHERE canceled > 0 OR expired > 0;
INSERT INTO batch_reservations (batch_id, size) SELECT id, size FROM batches WHERE ended_at IS NULL;
INSERT INTO batch_quota (reserved) SELECT COALESCE(SUM(size), 0) FROM batch_reservations;
