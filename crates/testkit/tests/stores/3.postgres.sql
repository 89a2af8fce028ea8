CREATE TABLE public._sqlx_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);
CREATE TABLE public.batch_items (
    batch_id text NOT NULL,
    ordinal bigint NOT NULL,
    custom_id text NOT NULL,
    worker_id text,
    params text,
    result text
);
CREATE TABLE public.batch_owners (
    batch_id text NOT NULL,
    tenant text NOT NULL
);
CREATE TABLE public.batch_quota (
    reserved bigint NOT NULL,
    tenant text DEFAULT 'default'::text NOT NULL
);
CREATE TABLE public.batch_reservations (
    batch_id text NOT NULL,
    size bigint NOT NULL,
    tenant text DEFAULT 'default'::text NOT NULL
);
CREATE TABLE public.batches (
    id text NOT NULL,
    model text NOT NULL,
    size bigint NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    canceled_at bigint,
    ended_at bigint,
    processing bigint NOT NULL,
    succeeded bigint DEFAULT 0 NOT NULL,
    errored bigint DEFAULT 0 NOT NULL,
    canceled bigint DEFAULT 0 NOT NULL,
    expired bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.conversation_items (
    conversation_id text NOT NULL,
    ordinal bigint NOT NULL,
    id text NOT NULL,
    size bigint NOT NULL,
    item text NOT NULL
);
CREATE TABLE public.conversation_objects (
    conversation_id text NOT NULL,
    created_at bigint NOT NULL,
    next_ordinal bigint NOT NULL,
    metadata text NOT NULL
);
CREATE TABLE public.conversation_owners (
    conversation_id text NOT NULL,
    tenant text NOT NULL
);
CREATE TABLE public.conversation_turns (
    response_id text NOT NULL,
    conversation_id text NOT NULL,
    end_ordinal bigint NOT NULL
);
CREATE TABLE public.conversations (
    id text NOT NULL,
    used_at bigint NOT NULL,
    size bigint NOT NULL
);
CREATE TABLE public.daily_usage (
    tenant text NOT NULL,
    day text NOT NULL,
    model text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL
);
CREATE TABLE public.file_batches (
    batch_id text NOT NULL,
    endpoint text NOT NULL,
    source text NOT NULL,
    outputs text,
    finalize_at bigint
);
CREATE TABLE public.file_chunks (
    file_id text NOT NULL,
    ordinal bigint NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.files (
    id text NOT NULL,
    tenant text NOT NULL,
    filename text NOT NULL,
    purpose text NOT NULL,
    bytes bigint NOT NULL,
    size bigint NOT NULL,
    created_at bigint NOT NULL,
    is_hidden bigint NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.hidden_batches (
    batch_id text NOT NULL,
    purge_at bigint NOT NULL
);
CREATE VIEW public.owned_batches AS
 SELECT batches.id,
    batches.model,
    batches.size,
    batches.created_at,
    batches.expires_at,
    batches.canceled_at,
    batches.ended_at,
    batches.processing,
    batches.succeeded,
    batches.errored,
    batches.canceled,
    batches.expired,
    COALESCE(batch_owners.tenant, 'default'::text) AS tenant
   FROM (public.batches
     LEFT JOIN public.batch_owners ON ((batch_owners.batch_id = batches.id)));
CREATE VIEW public.owned_conversations AS
 SELECT conversations.id,
    conversations.used_at,
    conversations.size,
    COALESCE(conversation_owners.tenant, 'default'::text) AS tenant
   FROM (public.conversations
     LEFT JOIN public.conversation_owners ON ((conversation_owners.conversation_id = conversations.id)));
CREATE TABLE public.response_events (
    response_id text NOT NULL,
    first_sequence bigint NOT NULL,
    last_sequence bigint NOT NULL,
    events text NOT NULL
);
CREATE TABLE public.responses (
    id text NOT NULL,
    conversation_id text NOT NULL,
    parent_id text,
    model text NOT NULL,
    size bigint NOT NULL,
    leased_until bigint,
    request text,
    input text NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.running_turns (
    id text NOT NULL,
    conversation_id text NOT NULL,
    leased_until bigint NOT NULL
);
CREATE TABLE public.workers (
    id text NOT NULL,
    alive_until bigint NOT NULL
);
INSERT INTO public._sqlx_migrations VALUES (1, 'hilt', '2027-01-02 09:11:18.8769+00', true, '\x4928091efc419625f4e4a6d062948c801c05383284feda51dbf0fb01220630f0ebf1784eb0137c2de2ee71e703d1af05', 7180120);
INSERT INTO public._sqlx_migrations VALUES (2, 'hilt', '2027-01-02 09:11:18.8769+00', true, '\x70694ea96da2837a75478658b25474344507188318ac4ddd2d955f62d55c0153b5db4753185675a5880abbdefbe84d89', 2962123);
INSERT INTO public._sqlx_migrations VALUES (3, 'hilt', '2027-01-02 09:11:18.8769+00', true, '\x9ba4e8f1c403a089e0cf54f86c42ad50744441d06d6690133fe196f6a18253b624f59a5b53127bf8ffc763a989afd28a', 8080684);
INSERT INTO public.batch_items VALUES ('msgbatch_d4617174df70a36a89ca09d7fb152844', 1, 'item-1', NULL, NULL, '{"error":{"type":"error","error":{"type":"invalid_request_error","message":"messages: must not be empty"}},"type":"errored"}');
INSERT INTO public.batch_items VALUES ('msgbatch_d4617174df70a36a89ca09d7fb152844', 0, 'item-0', NULL, NULL, '{"message":{"id":"msg_3a9a48ff9957b0219da5fcafd28eb631","type":"message","role":"assistant","model":"llama3","content":[{"type":"text","text":"This is the fake backend. No model ran."}],"stop_reason":"end_turn","stop_sequence":null,"usage":{"input_tokens":10,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":24}},"type":"succeeded"}');
INSERT INTO public.batch_owners VALUES ('batch_b72777867c8edc08bfd96fe4f37922bf', 'a');
INSERT INTO public.batch_quota VALUES (495, 'default');
INSERT INTO public.batch_quota VALUES (2646, 'a');
INSERT INTO public.batch_reservations VALUES ('msgbatch_d4617174df70a36a89ca09d7fb152844', 495, 'default');
INSERT INTO public.batches VALUES ('msgbatch_d4617174df70a36a89ca09d7fb152844', 'llama3', 495, 1798881079099, 1798967479099, NULL, 1798881079119, 0, 1, 1, 0, 0);
INSERT INTO public.batches VALUES ('batch_b72777867c8edc08bfd96fe4f37922bf', '["a","llama3"]', 167, 1798881079151, 1798967479151, NULL, 1798881079165, 0, 1, 0, 0, 0);
INSERT INTO public.conversation_items VALUES ('conv_52e648f811288764bf9394f0406351c0', 0, 'item_7b840054381c903bdc1dab44916ac9f7', 136, '{"role":"user","content":[{"type":"input_text","text":"Hi"}],"type":"message","status":"completed"}');
INSERT INTO public.conversation_items VALUES ('conv_52e648f811288764bf9394f0406351c0', 1, 'msg_streamed_0', 187, '{"type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}');
INSERT INTO public.conversation_objects VALUES ('conv_52e648f811288764bf9394f0406351c0', 1798881079106, 2, '{}');
INSERT INTO public.conversation_owners VALUES ('conv_52e648f811288764bf9394f0406351c0', 'a');
INSERT INTO public.conversation_owners VALUES ('conv_97145687a9dbb8b8fc1d5e941420f398', 'a');
INSERT INTO public.conversation_turns VALUES ('a/resp_streamed', 'conv_52e648f811288764bf9394f0406351c0', 0);
INSERT INTO public.conversations VALUES ('conv_dd3e03b3347f279725f3c2e26ce56438', 1798881079093, 2062);
INSERT INTO public.conversations VALUES ('conv_52e648f811288764bf9394f0406351c0', 1798881079134, 581);
INSERT INTO public.conversations VALUES ('conv_97145687a9dbb8b8fc1d5e941420f398', 1798881079137, 8628);
INSERT INTO public.daily_usage VALUES ('a', '2027-01-02', 'llama3', 2, 12, 0, 48, 0);
INSERT INTO public.daily_usage VALUES ('default', '2027-01-02', 'llama3', 3, 65, 0, 72, 0);
INSERT INTO public.file_batches VALUES ('batch_b72777867c8edc08bfd96fe4f37922bf', '/v1/completions', '{"endpoint":"/v1/completions","input_file_id":"file-1a2d5aaef65326b9f28e8dea99663c6dda2d71039f0","model":"llama3","metadata":null,"output_lifetime_s":null,"errors":[]}', '{"finalized_at":1798881079176,"output_file_id":"file-1a2d5aaef823aebb3b00f52078f1ef29be98c08d1c9","error_file_id":null,"usage":{"input_tokens":2,"input_tokens_details":{"cached_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":26}}', NULL);
INSERT INTO public.file_chunks VALUES ('file-1a2d5aaef65326b9f28e8dea99663c6dda2d71039f0', 0, '\x7b22637573746f6d5f6964223a20226974656d2d30222c2022626f6479223a207b2270726f6d7074223a20224869227d7d');
INSERT INTO public.file_chunks VALUES ('file-1a2d5aaef823aebb3b00f52078f1ef29be98c08d1c9', 0, '\x7b226964223a2262617463685f7265715f6330346264656265373739373036366634383734373463333434616538313434222c22637573746f6d5f6964223a226974656d2d30222c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a227265715f6138373330636461373639326434313865363935326638653863626234353839222c22626f6479223a7b226964223a22636d706c2d3464363134373565363264323037613836323237656439613462393761646630222c226f626a656374223a22746578745f636f6d706c6574696f6e222c2263726561746564223a313739383838313037392c226d6f64656c223a226c6c616d6133222c2263686f69636573223a5b7b22696e646578223a302c2274657874223a2254686973206973207468652066616b65206261636b656e642e204e6f206d6f64656c2072616e2e222c226c6f6770726f6273223a6e756c6c2c2266696e6973685f726561736f6e223a2273746f70222c2273746f705f726561736f6e223a6e756c6c2c22746f6b656e5f696473223a6e756c6c7d5d2c227573616765223a7b2270726f6d70745f746f6b656e73223a322c22636f6d706c6574696f6e5f746f6b656e73223a32342c22746f74616c5f746f6b656e73223a32362c2270726f6d70745f746f6b656e735f64657461696c73223a7b226361636865645f746f6b656e73223a307d7d7d7d2c226572726f72223a6e756c6c7d0a');
INSERT INTO public.files VALUES ('file-1a2d5aaef65326b9f28e8dea99663c6dda2d71039f0', 'a', 'in.jsonl', 'batch', 49, 1073, 1798881079141, 0, 4798881079141);
INSERT INTO public.files VALUES ('file-1a2d5aaef823aebb3b00f52078f1ef29be98c08d1c9', 'a', 'batch_b72777867c8edc08bfd96fe4f37922bf_output.jsonl', 'batch_output', 549, 1573, 1798881079170, 0, 4798881079170);
INSERT INTO public.response_events VALUES ('a/resp_streamed', 0, 1, 'response.created {"response":{"id":"resp_streamed","object":"response","created_at":1798881079,"completed_at":null,"model":"llama3","status":"in_progress","error":null,"incomplete_details":null,"output":[],"instructions":null,"previous_response_id":null,"conversation":{"id":"conv_52e648f811288764bf9394f0406351c0"},"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}},"type":"response.created","sequence_number":0}
response.in_progress {"response":{"id":"resp_streamed","object":"response","created_at":1798881079,"completed_at":null,"model":"llama3","status":"in_progress","error":null,"incomplete_details":null,"output":[],"instructions":null,"previous_response_id":null,"conversation":{"id":"conv_52e648f811288764bf9394f0406351c0"},"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}},"type":"response.in_progress","sequence_number":1}
');
INSERT INTO public.response_events VALUES ('a/resp_streamed', 2, 29, 'response.output_item.added {"output_index":0,"item":{"type":"message","id":"msg_streamed_0","status":"in_progress","role":"assistant","content":[]},"type":"response.output_item.added","sequence_number":2}
response.content_part.added {"part":{"type":"output_text","text":"","annotations":[],"logprobs":[]},"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.content_part.added","sequence_number":3}
response.output_text.delta {"delta":"T","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":4}
response.output_text.delta {"delta":"his","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":5}
response.output_text.delta {"delta":" ","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":6}
response.output_text.delta {"delta":"is","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":7}
response.output_text.delta {"delta":" t","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":8}
response.output_text.delta {"delta":"he","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":9}
response.output_text.delta {"delta":" fa","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":10}
response.output_text.delta {"delta":"k","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":11}
response.output_text.delta {"delta":"e","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":12}
response.output_text.delta {"delta":" ba","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":13}
response.output_text.delta {"delta":"c","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":14}
response.output_text.delta {"delta":"k","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":15}
response.output_text.delta {"delta":"en","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":16}
response.output_text.delta {"delta":"d","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":17}
response.output_text.delta {"delta":".","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":18}
response.output_text.delta {"delta":" ","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":19}
response.output_text.delta {"delta":"N","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":20}
response.output_text.delta {"delta":"o","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":21}
response.output_text.delta {"delta":" mo","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":22}
response.output_text.delta {"delta":"de","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":23}
response.output_text.delta {"delta":"l","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":24}
response.output_text.delta {"delta":" ran","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":25}
response.output_text.delta {"delta":".","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.delta","sequence_number":26}
response.output_text.done {"text":"This is the fake backend. No model ran.","logprobs":[],"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.output_text.done","sequence_number":27}
response.content_part.done {"part":{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]},"item_id":"msg_streamed_0","output_index":0,"content_index":0,"type":"response.content_part.done","sequence_number":28}
response.output_item.done {"output_index":0,"item":{"type":"message","id":"msg_streamed_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]},"type":"response.output_item.done","sequence_number":29}
');
INSERT INTO public.response_events VALUES ('a/resp_streamed', 30, 30, 'response.completed {"response":{"id":"resp_streamed","object":"response","created_at":1798881079,"completed_at":1798881079,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_streamed_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":10,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":34},"instructions":null,"previous_response_id":null,"conversation":{"id":"conv_52e648f811288764bf9394f0406351c0"},"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}},"type":"response.completed","sequence_number":30}
');
INSERT INTO public.responses VALUES ('resp_first', 'conv_dd3e03b3347f279725f3c2e26ce56438', NULL, 'llama3', 1026, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"one"}],"type":"message","id":"item_ca09287ad29ca6ef8dda84017a43131c","status":"completed"}]', '{"id":"resp_first","object":"response","created_at":1798881079,"completed_at":1798881079,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_first_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":10,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":34},"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_second', 'conv_dd3e03b3347f279725f3c2e26ce56438', 'resp_first', 'llama3', 1036, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"two"}],"type":"message","id":"item_3e691e758f8621b0cc50f5346be31349","status":"completed"}]', '{"id":"resp_second","object":"response","created_at":1798881079,"completed_at":1798881079,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_second_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":45,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":69},"instructions":null,"previous_response_id":"resp_first","tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('a/resp_streamed', 'conv_97145687a9dbb8b8fc1d5e941420f398', NULL, 'llama3', 1092, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Hi"}],"type":"message","id":"item_7b840054381c903bdc1dab44916ac9f7","status":"completed"}]', '{"id":"resp_streamed","object":"response","created_at":1798881079,"completed_at":1798881079,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_streamed_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":10,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":34},"instructions":null,"previous_response_id":null,"conversation":{"id":"conv_52e648f811288764bf9394f0406351c0"},"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"max_tool_calls":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}}');
INSERT INTO public.workers VALUES ('worker_f00242da584582a68335241d2cbaaea0', 1798881094160);
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_pkey PRIMARY KEY (batch_id, ordinal);
ALTER TABLE ONLY public.batch_owners
    ADD CONSTRAINT batch_owners_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.batch_reservations
    ADD CONSTRAINT batch_reservations_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.conversation_items
    ADD CONSTRAINT conversation_items_conversation_id_id_key UNIQUE (conversation_id, id);
ALTER TABLE ONLY public.conversation_items
    ADD CONSTRAINT conversation_items_pkey PRIMARY KEY (conversation_id, ordinal);
ALTER TABLE ONLY public.conversation_objects
    ADD CONSTRAINT conversation_objects_pkey PRIMARY KEY (conversation_id);
ALTER TABLE ONLY public.conversation_owners
    ADD CONSTRAINT conversation_owners_pkey PRIMARY KEY (conversation_id);
ALTER TABLE ONLY public.conversation_turns
    ADD CONSTRAINT conversation_turns_pkey PRIMARY KEY (response_id);
ALTER TABLE ONLY public.conversations
    ADD CONSTRAINT conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.daily_usage
    ADD CONSTRAINT daily_usage_pkey PRIMARY KEY (tenant, day, model);
ALTER TABLE ONLY public.file_batches
    ADD CONSTRAINT file_batches_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT file_chunks_pkey PRIMARY KEY (file_id, ordinal);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.hidden_batches
    ADD CONSTRAINT hidden_batches_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.response_events
    ADD CONSTRAINT response_events_pkey PRIMARY KEY (response_id, first_sequence);
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.running_turns
    ADD CONSTRAINT running_turns_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX batch_items_open ON public.batch_items USING btree (batch_id, ordinal) WHERE (result IS NULL);
CREATE UNIQUE INDEX batch_quota_by_tenant ON public.batch_quota USING btree (tenant);
CREATE INDEX batches_by_age ON public.batches USING btree (created_at, id);
CREATE INDEX batches_by_end ON public.batches USING btree (ended_at);
CREATE INDEX batches_runnable ON public.batches USING btree (model, created_at, id) WHERE ((ended_at IS NULL) AND (canceled_at IS NULL));
CREATE INDEX conversations_by_use ON public.conversations USING btree (used_at);
CREATE INDEX file_batches_to_finalize ON public.file_batches USING btree (finalize_at) WHERE (finalize_at IS NOT NULL);
CREATE INDEX files_by_age ON public.files USING btree (tenant, created_at, id);
CREATE INDEX files_by_expiry ON public.files USING btree (expires_at);
CREATE INDEX response_events_by_end ON public.response_events USING btree (response_id, last_sequence);
CREATE INDEX responses_by_conversation ON public.responses USING btree (conversation_id);
CREATE INDEX responses_running ON public.responses USING btree (leased_until) WHERE (leased_until IS NOT NULL);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.batch_owners
    ADD CONSTRAINT batch_owners_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.batch_reservations
    ADD CONSTRAINT batch_reservations_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.conversation_items
    ADD CONSTRAINT conversation_items_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.conversation_objects
    ADD CONSTRAINT conversation_objects_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.conversation_owners
    ADD CONSTRAINT conversation_owners_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.conversation_turns
    ADD CONSTRAINT conversation_turns_response_id_fkey FOREIGN KEY (response_id) REFERENCES public.responses(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.file_batches
    ADD CONSTRAINT file_batches_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT file_chunks_file_id_fkey FOREIGN KEY (file_id) REFERENCES public.files(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.hidden_batches
    ADD CONSTRAINT hidden_batches_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.response_events
    ADD CONSTRAINT response_events_response_id_fkey FOREIGN KEY (response_id) REFERENCES public.responses(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
