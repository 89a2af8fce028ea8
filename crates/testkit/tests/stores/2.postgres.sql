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
CREATE TABLE public.batch_quota (
    reserved bigint NOT NULL
);
CREATE TABLE public.batch_reservations (
    batch_id text NOT NULL,
    size bigint NOT NULL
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
CREATE TABLE public.conversations (
    id text NOT NULL,
    used_at bigint NOT NULL,
    size bigint NOT NULL
);
CREATE TABLE public.hidden_batches (
    batch_id text NOT NULL,
    purge_at bigint NOT NULL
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
INSERT INTO public._sqlx_migrations VALUES (1, 'hilt', '2026-12-25 13:00:53.588379+00', true, '\x4928091efc419625f4e4a6d062948c801c05383284feda51dbf0fb01220630f0ebf1784eb0137c2de2ee71e703d1af05', 20593296);
INSERT INTO public._sqlx_migrations VALUES (2, 'hilt', '2026-12-27 11:40:55.103892+00', true, '\x70694ea96da2837a75478658b25474344507188318ac4ddd2d955f62d55c0153b5db4753185675a5880abbdefbe84d89', 26362239);
INSERT INTO public.batch_items VALUES ('msgbatch_d7fbc8d0265d464bf146c13e4127bc5a', 1, 'item-1', NULL, NULL, '{"error":{"type":"error","error":{"type":"invalid_request_error","message":"messages: this field is required"}},"type":"errored"}');
INSERT INTO public.batch_items VALUES ('msgbatch_d7fbc8d0265d464bf146c13e4127bc5a', 0, 'item-0', NULL, NULL, '{"message":{"id":"msg_c4b47af5b0da7e46f8be25859a793300","type":"message","role":"assistant","model":"llama3","content":[{"type":"text","text":"This is the fake backend. No model ran."}],"stop_reason":"end_turn","stop_sequence":null,"usage":{"input_tokens":10,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":24}},"type":"succeeded"}');
INSERT INTO public.batch_quota VALUES (0);
INSERT INTO public.batches VALUES ('msgbatch_d7fbc8d0265d464bf146c13e4127bc5a', 'llama3', 500, 1798203655126, 1798290055126, NULL, 1798203655145, 0, 1, 1, 0, 0);
INSERT INTO public.conversations VALUES ('resp_first', 1798203655107, 2018);
INSERT INTO public.responses VALUES ('resp_first', 'resp_first', NULL, 'llama3', 1004, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"one"}],"type":"message","id":"item_da3d149b5d2a33d0bf3aa509bbc96b4b","status":"completed"}]', '{"id":"resp_first","object":"response","created_at":1798203655,"completed_at":1798203655,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_first_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":10,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":34},"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_second', 'resp_first', 'resp_first', 'llama3', 1014, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"two"}],"type":"message","id":"item_2633142e907cfd25283bca14b4d55285","status":"completed"}]', '{"id":"resp_second","object":"response","created_at":1798203655,"completed_at":1798203655,"model":"llama3","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_second_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"This is the fake backend. No model ran.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":45,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":24,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":69},"instructions":null,"previous_response_id":"resp_first","tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_pkey PRIMARY KEY (batch_id, ordinal);
ALTER TABLE ONLY public.batch_reservations
    ADD CONSTRAINT batch_reservations_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.conversations
    ADD CONSTRAINT conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.hidden_batches
    ADD CONSTRAINT hidden_batches_pkey PRIMARY KEY (batch_id);
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.running_turns
    ADD CONSTRAINT running_turns_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX batch_items_open ON public.batch_items USING btree (batch_id, ordinal) WHERE (result IS NULL);
CREATE INDEX batches_by_age ON public.batches USING btree (created_at, id);
CREATE INDEX batches_by_end ON public.batches USING btree (ended_at);
CREATE INDEX batches_runnable ON public.batches USING btree (model, created_at, id) WHERE ((ended_at IS NULL) AND (canceled_at IS NULL));
CREATE INDEX conversations_by_use ON public.conversations USING btree (used_at);
CREATE INDEX responses_by_conversation ON public.responses USING btree (conversation_id);
CREATE INDEX responses_running ON public.responses USING btree (leased_until) WHERE (leased_until IS NOT NULL);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.batch_reservations
    ADD CONSTRAINT batch_reservations_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.hidden_batches
    ADD CONSTRAINT hidden_batches_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
