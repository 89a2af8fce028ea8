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
CREATE TABLE public.workers (
    id text NOT NULL,
    alive_until bigint NOT NULL
);
INSERT INTO public._sqlx_migrations VALUES (1, 'hilt', '2027-01-02 09:21:55.108868+00', true, '\x4928091efc419625f4e4a6d062948c801c05383284feda51dbf0fb01220630f0ebf1784eb0137c2de2ee71e703d1af05', 5174686);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 2, 'item-2', 'worker_9fbd4e7c074cd1341a15004a3481b743', '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 2"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_3e3908acc41680b72bac6ed061d6d11f', 1, 'item-1', NULL, NULL, '{"error":{"type":"error","error":{"type":"invalid_request_error","message":"messages: must not be empty"}},"type":"errored"}');
INSERT INTO public.batch_items VALUES ('msgbatch_3e3908acc41680b72bac6ed061d6d11f', 0, 'item-0', NULL, NULL, '{"message":{"id":"msg_c01d656803bdba38614b069590793069","type":"message","role":"assistant","model":"released","content":[{"type":"text","text":"Any other reply."}],"stop_reason":"end_turn","stop_sequence":null,"usage":{"input_tokens":10,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":12}},"type":"succeeded"}');
INSERT INTO public.batch_items VALUES ('msgbatch_3e3908acc41680b72bac6ed061d6d11f', 2, 'item-2', NULL, NULL, '{"message":{"id":"msg_bc3f0ddf35241e7fa734b58eacbb536c","type":"message","role":"assistant","model":"released","content":[{"type":"text","text":"A"}],"stop_reason":"max_tokens","stop_sequence":null,"usage":{"input_tokens":10,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":1}},"type":"succeeded"}');
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 3, 'item-3', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 3"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 4, 'item-4', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 4"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 5, 'item-5', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 5"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 6, 'item-6', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 6"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 7, 'item-7', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 7"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 8, 'item-8', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 8"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 9, 'item-9', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 9"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 10, 'item-10', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 10"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 11, 'item-11', NULL, '{"max_tokens": 400, "temperature": 0, "messages": [{"role": "user", "content": "Item 11"}]}', NULL);
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 0, 'item-0', NULL, NULL, '{"message":{"id":"msg_3bef251987bb37f18969068e0f01f468","type":"message","role":"assistant","model":"released","content":[{"type":"text","text":" cotlundes� pin@ pin@ pin@ pin sun�so dutccincincincincincin dun daU@ pinA han� wut cut@ pin@ pin mus cat bin�fes ten man man nuts�fes woncer_��fescusbas pit�� nuts pitper cat�� put�lottun non bin� ten� ten� ten� nuts pit cotp mu wot pin� cot cat�� nuts pit cotp�lottun non binsenb�b& b caH caH canu nutsystem� put� sut wut�ҩlut can� put�lut can� put� cotro��porporpor mu wotru wu mandiutcit ca lar� da ferҩ� nutslunfi\u000f�tosni� wuutcit caH s nosas las cos rerfes ten� ten� ten� ten3A tat cun pit cotp cotp cotp cotp cotpnhus hur cat�ƶ� put� les� dur� ten3A tat cunnsut nas les cus0dit� ten3 s nos�� dutcb&att.tor\tlitlunb&�\f� dur� ten� ten3� ten� ten3� ten� ten� ten3�� put�\fwas wu mantat bdes sutc won pin� wu man nutslunb ratsanNmitotl nassut las cos raru tususwirtos raru wuutcit wo{ lun tun\r hen wur les� wonB pin� wu man cotpnsut nas les hir mun\fwassotsyA tat bon notdut las cos ra� wu mantat bdes sutc woncer�att.� wu man cotp2�fes ten3 tu ras buntatpat cunb ratmon{ lun ten3 tu ras buntat b�w+tan pit cotpnsut nas�fessen can bon notdut les fu tu ras buntat bdes sutcoshespatru pa don les hir mun\f"}],"stop_reason":"max_tokens","stop_sequence":null,"usage":{"input_tokens":13,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":400}},"type":"succeeded"}');
INSERT INTO public.batch_items VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 1, 'item-1', NULL, NULL, '{"message":{"id":"msg_34e1c07c4029a714df780b11291995a0","type":"message","role":"assistant","model":"released","content":[{"type":"text","text":"cincin mantatpat dutc ca wiperrnor wus hus�utcit pen tu ban ron@ perpne2 binutcit pen tu ban�cerA tat bonpatsaAettus\u0016notans cis� wi\u0005nit1 cot\u0005@ perp si pa pit cotp non cot\u0005 pinotc ment wot\u0005cuntur dor pa dus3porfir� ciUutcit� darnihus hurron dun lasat� supot buntatit pentur buntat darnihus ternunfi� wot dunhot n''�hon man ror� su� lin� put bos�� wusc ren� ten3porlotfi�utcit� dar�hencosmon ternunhencosmissystem net� wus bit ticon tunat�utcitfesk wast cot�husnutmitmarmitmarta�� hur sisdorutcit� dar'' wu man cotp cotp cotp non cot�cin cotp cotp foҩsofat hus�tit\u0003ans�b& hussut dutccin cotp non cotsonbin net+cin cotp wis cotp:I:wenporlotfidem�utcit�Nmit�Nmit�Nmit�hbin������������duursesmit�hbinentp minriLwos�� cipit< les��so< nutsa�ton�A tat nis mur�pat� ten3porlotfidem��b& hus�dur� wis cotp cotp cotp cotp cotp cotp cotp cotp nonϭwenporlotfidemcusbas banmit�urg,ҩ�b ratp minlinbos ten3porlotfipatru cut mosriras! dar''lirfatd� les cut mosras lesriLlit: cipit< cat� cipit< nutsa cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp cotp"}],"stop_reason":"max_tokens","stop_sequence":null,"usage":{"input_tokens":13,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":400}},"type":"succeeded"}');
INSERT INTO public.batch_items VALUES ('msgbatch_8c5696822a15274550ab320bea823ac8', 0, 'item-0', NULL, NULL, '{"type":"canceled"}');
INSERT INTO public.batch_items VALUES ('msgbatch_8c5696822a15274550ab320bea823ac8', 1, 'item-1', NULL, NULL, '{"type":"canceled"}');
INSERT INTO public.batches VALUES ('msgbatch_3e3908acc41680b72bac6ed061d6d11f', 'released', 804, 1798881715241, 4798881715241, NULL, 1798881715252, 0, 2, 1, 0, 0);
INSERT INTO public.batches VALUES ('msgbatch_6969667c1002ab4fb88a9e1c4c5e0629', 'released', 4174, 1798881715344, 4798881715344, NULL, NULL, 10, 2, 0, 0, 0);
INSERT INTO public.batches VALUES ('msgbatch_8c5696822a15274550ab320bea823ac8', 'released', 180, 1798881715446, 4798881715446, 1798881715453, 1798881715457, 0, 0, 0, 2, 0);
INSERT INTO public.conversations VALUES ('resp_first', 1798881715202, 3010);
INSERT INTO public.conversations VALUES ('resp_tools', 1798881715208, 1553);
INSERT INTO public.conversations VALUES ('resp_cut_short', 1798881715213, 997);
INSERT INTO public.conversations VALUES ('resp_background', 1798881715216, 1004);
INSERT INTO public.conversations VALUES ('resp_deleted', 1798881715236, 0);
INSERT INTO public.conversations VALUES ('resp_unfinished', 1798881715417, 644);
INSERT INTO public.conversations VALUES ('resp_cancelled', 1798881715424, 641);
INSERT INTO public.responses VALUES ('resp_first', 'resp_first', NULL, 'released', 1015, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Turn one: é, 世界."}],"type":"message","id":"item_bf096901d53200b64732064d0e6c38d3","status":"completed"}]', '{"id":"resp_first","object":"response","created_at":1798881715,"completed_at":1798881715,"model":"released","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_first_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Reply one.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":39,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":10,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":49},"instructions":"Be brief.","previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{"key":"value"}}');
INSERT INTO public.responses VALUES ('resp_second', 'resp_first', 'resp_first', 'released', 992, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Turn two."}],"type":"message","id":"item_4565ebcfccfc3a48286d743a4271bfb2","status":"completed"}]', '{"id":"resp_second","object":"response","created_at":1798881715,"completed_at":1798881715,"model":"released","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_second_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Reply two.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":52,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":9,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":61},"instructions":null,"previous_response_id":"resp_first","tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":0.5,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_branch', 'resp_first', 'resp_first', 'released', 1003, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"A branch."}],"type":"message","id":"item_d03797b0b2928d82998b2e6bdd3ea13d","status":"completed"}]', '{"id":"resp_branch","object":"response","created_at":1798881715,"completed_at":1798881715,"model":"released","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_branch_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Reply on the branch.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":52,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":15,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":67},"instructions":null,"previous_response_id":"resp_first","tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_tools', 'resp_tools', NULL, 'released', 1553, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Is it raining?"}],"type":"message","id":"item_4541f3a27e48d3b4689ce75fe803056d","status":"completed"},{"type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"I must look."}],"id":"item_da96c1798f5f52ab1d5f4ed608f864cc","status":"completed"},{"type":"function_call","call_id":"call_1","name":"weather","arguments":"{\"city\": \"Oslo\"}","id":"item_5931fa5317cea7f4d95665482bf0bcbf","status":"completed"},{"type":"function_call_output","call_id":"call_1","output":"Drizzle.","id":"item_a977640bbe2cc40495bbc15cbc10b63f","status":"completed"}]', '{"id":"resp_tools","object":"response","created_at":1798881715,"completed_at":1798881715,"model":"released","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_tools_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Reply to a tool.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":384,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":13,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":397},"instructions":null,"previous_response_id":null,"tools":[{"type":"function","name":"weather","parameters":{"type":"object","properties":{}},"strict":false}],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_cut_short', 'resp_cut_short', NULL, 'released', 997, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Go on."}],"type":"message","id":"item_1ec3ef115751a748cbbf95f6f8294c34","status":"completed"}]', '{"id":"resp_cut_short","object":"response","created_at":1798881715,"completed_at":null,"model":"released","status":"incomplete","error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[{"type":"message","id":"msg_cut_short_0","status":"incomplete","role":"assistant","content":[{"type":"output_text","text":"A","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":13,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":1,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":14},"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":1,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":false,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_background', 'resp_background', NULL, 'released', 1004, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Take your time."}],"type":"message","id":"item_614f9b6da415dc52b5c503d9c7f8906f","status":"completed"}]', '{"id":"resp_background","object":"response","created_at":1798881715,"completed_at":1798881715,"model":"released","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_background_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Any other reply.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":19,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":12,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":31},"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_unfinished', 'resp_unfinished', NULL, 'released', 644, 1798881716418, '{"request_id": "resp_unfinished", "input": "Never stop.", "background": true, "ignore_eos": true}', '[{"role":"user","content":[{"type":"input_text","text":"Never stop."}],"type":"message","id":"item_72299dd13a97b79b8340ccf42479226b","status":"completed"}]', '{"id":"resp_unfinished","object":"response","created_at":1798881715,"completed_at":null,"model":"released","status":"in_progress","error":null,"incomplete_details":null,"output":[],"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}}');
INSERT INTO public.responses VALUES ('resp_cancelled', 'resp_cancelled', NULL, 'released', 641, NULL, NULL, '[{"role":"user","content":[{"type":"input_text","text":"Never mind."}],"type":"message","id":"item_3cb8e51cd02c782cca585368fb7081ab","status":"completed"}]', '{"id":"resp_cancelled","object":"response","created_at":1798881715,"completed_at":null,"model":"released","status":"cancelled","error":null,"incomplete_details":null,"output":[],"instructions":null,"previous_response_id":null,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"reasoning":{"effort":null,"summary":null},"text":{"format":{"type":"text"}},"truncation":"disabled","store":true,"background":true,"metadata":{}}');
INSERT INTO public.workers VALUES ('worker_a54a8d07e6ace8bf249ffbdaa6d1fceb', 1798881716250);
INSERT INTO public.workers VALUES ('worker_9fbd4e7c074cd1341a15004a3481b743', 1798881716451);
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_pkey PRIMARY KEY (batch_id, ordinal);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.conversations
    ADD CONSTRAINT conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX batch_items_open ON public.batch_items USING btree (batch_id, ordinal) WHERE (result IS NULL);
CREATE INDEX batches_by_age ON public.batches USING btree (created_at, id);
CREATE INDEX batches_by_end ON public.batches USING btree (ended_at);
CREATE INDEX conversations_by_use ON public.conversations USING btree (used_at);
CREATE INDEX responses_by_conversation ON public.responses USING btree (conversation_id);
CREATE INDEX responses_running ON public.responses USING btree (leased_until) WHERE (leased_until IS NOT NULL);
ALTER TABLE ONLY public.batch_items
    ADD CONSTRAINT batch_items_batch_id_fkey FOREIGN KEY (batch_id) REFERENCES public.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT responses_conversation_id_fkey FOREIGN KEY (conversation_id) REFERENCES public.conversations(id) ON DELETE CASCADE;
