-- The tables of format 1 are left as they are, so a server of that format which is already running can work on beside newer ones.
-- What it writes has no owner, and what has no owner is the default tenant's.
--
-- Two of their columns hold more than they did, in forms which that server never looks for:
-- * `responses.id` and `responses.parent_id` are `TENANT/ID` for any other tenant than the default, since clients can choose ids.
-- * `batches.model` is `["TENANT","MODEL"]`, except in a Message Batch of the default tenant.

CREATE TABLE conversation_owners (
    conversation_id TEXT PRIMARY KEY REFERENCES conversations (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL
);
CREATE VIEW owned_conversations AS
    SELECT id, used_at, size, COALESCE(tenant, 'default') AS tenant
    FROM conversations LEFT JOIN conversation_owners ON conversation_id = id;

CREATE TABLE batch_owners (
    batch_id TEXT PRIMARY KEY REFERENCES batches (id) ON DELETE CASCADE,
    tenant TEXT NOT NULL
);
CREATE VIEW owned_batches AS
    SELECT batches.*, COALESCE(tenant, 'default') AS tenant FROM batches LEFT JOIN batch_owners ON batch_id = id;

-- The quota now has a row for each tenant, and counts files too.
ALTER TABLE batch_reservations ADD COLUMN tenant TEXT NOT NULL DEFAULT 'default';
ALTER TABLE batch_quota ADD COLUMN tenant TEXT NOT NULL DEFAULT 'default';
CREATE UNIQUE INDEX batch_quota_by_tenant ON batch_quota (tenant);

-- A conversation of the Conversations API. It holds items, where any other conversation holds responses.
CREATE TABLE conversation_objects (
    conversation_id TEXT PRIMARY KEY REFERENCES conversations (id) ON DELETE CASCADE,
    created_at BIGINT NOT NULL,
    next_ordinal BIGINT NOT NULL,
    metadata TEXT NOT NULL
);
CREATE TABLE conversation_items (
    conversation_id TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
    ordinal BIGINT NOT NULL,
    id TEXT NOT NULL,
    size BIGINT NOT NULL,
    -- The item's object, without its id.
    item TEXT NOT NULL,
    PRIMARY KEY (conversation_id, ordinal),
    UNIQUE (conversation_id, id)
);

-- A response that was given the items of such a conversation, up to but not including `end_ordinal`.
CREATE TABLE conversation_turns (
    response_id TEXT PRIMARY KEY REFERENCES responses (id) ON DELETE CASCADE,
    conversation_id TEXT NOT NULL,
    end_ordinal BIGINT NOT NULL
);

-- Some events of a background response's stream. Each is a line with its type, a space and its JSON.
CREATE TABLE response_events (
    response_id TEXT NOT NULL REFERENCES responses (id) ON DELETE CASCADE,
    first_sequence BIGINT NOT NULL,
    last_sequence BIGINT NOT NULL,
    events TEXT NOT NULL,
    PRIMARY KEY (response_id, first_sequence)
);
CREATE INDEX response_events_by_end ON response_events (response_id, last_sequence);

CREATE TABLE files (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    -- What it counts for in its tenant's quota.
    size BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- It is hidden while it is being written or deleted. Either way, a sweep removes it after `expires_at`.
    is_hidden BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX files_by_age ON files (tenant, created_at, id);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE TABLE file_chunks (
    file_id TEXT NOT NULL REFERENCES files (id) ON DELETE CASCADE,
    ordinal BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (file_id, ordinal)
);

-- A batch of OpenAI's API, which comes from a file and ends in files. Any other is a Message Batch.
CREATE TABLE file_batches (
    batch_id TEXT PRIMARY KEY REFERENCES batches (id) ON DELETE CASCADE,
    endpoint TEXT NOT NULL,
    -- What it was created with, and once its results are in files, what those are. Both are JSON.
    source TEXT NOT NULL,
    outputs TEXT,
    -- From when a server may take on the writing of those files. It is null once nothing is left to do.
    finalize_at BIGINT
);
CREATE INDEX file_batches_to_finalize ON file_batches (finalize_at) WHERE finalize_at IS NOT NULL;

-- What a tenant has used of a model on a day, which is in UTC and written as 2027-01-31.
CREATE TABLE daily_usage (
    tenant TEXT NOT NULL,
    day TEXT NOT NULL,
    model TEXT NOT NULL,
    requests BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    reasoning_tokens BIGINT NOT NULL,
    PRIMARY KEY (tenant, day, model)
);
