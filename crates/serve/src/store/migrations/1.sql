-- Times are Unix milliseconds, and sizes are bytes of JSON. A released migration never changes: sqlx checks its hash.

-- The responses that descend from one first turn. They are dropped together.
CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    used_at BIGINT NOT NULL,
    size BIGINT NOT NULL
);
CREATE INDEX conversations_by_use ON conversations (used_at);

CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    conversation_id TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
    parent_id TEXT,
    model TEXT NOT NULL,
    size BIGINT NOT NULL,
    -- While a background response runs: until when it is its server's, and the body of its request.
    leased_until BIGINT,
    request TEXT,
    -- The items of this turn alone, and the response object.
    input TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX responses_by_conversation ON responses (conversation_id);
CREATE INDEX responses_running ON responses (leased_until) WHERE leased_until IS NOT NULL;

CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    model TEXT NOT NULL,
    size BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    canceled_at BIGINT,
    ended_at BIGINT,
    processing BIGINT NOT NULL,
    succeeded BIGINT NOT NULL DEFAULT 0,
    errored BIGINT NOT NULL DEFAULT 0,
    canceled BIGINT NOT NULL DEFAULT 0,
    expired BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX batches_by_age ON batches (created_at, id);
CREATE INDEX batches_by_end ON batches (ended_at);

-- An item has its params until it has its result.
CREATE TABLE batch_items (
    batch_id TEXT NOT NULL REFERENCES batches (id) ON DELETE CASCADE,
    ordinal BIGINT NOT NULL,
    custom_id TEXT NOT NULL,
    worker_id TEXT,
    params TEXT,
    result TEXT,
    PRIMARY KEY (batch_id, ordinal)
);
CREATE INDEX batch_items_open ON batch_items (batch_id, ordinal) WHERE result IS NULL;

-- An item is leased for as long as its worker is alive.
CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    alive_until BIGINT NOT NULL
);
