//! A reply that goes on from the end of the last message.

use hilt_testkit::{Step, TestServer, tiny_model};
use serde_json::{Value, json};

use crate::database::Database;
use crate::support::{CHAT, MESSAGES, RESPONSES, allows, last_prompt, parsed, saying, tools, with};

/// Opens the reasoning for a new turn, and writes none in history, as DeepSeek's does.
const OPENS_REASONING: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|im_end|>{% endfor %}\
    {% if add_generation_prompt %}[assistant]<think>{% endif %}";
/// Writes reasoning in history, as Qwen3's does.
const WRITES_REASONING: &str = "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}\
    <think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}";

fn continuing(last: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Q"}, with(json!({"role": "assistant"}), last)]);
    json!({"messages": messages, "continue_final_message": true})
}

#[tokio::test]
async fn messages_continues_the_assistants_text_and_answers_after_an_empty_one() {
    let (server, fake) = saying(" is 4.").await;
    for text in ["The sum <|im_end|>", ""] {
        let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]);
        let reply = server.ok(MESSAGES, &json!({"messages": messages, "max_tokens": 9})).await;
        assert_eq!(reply["content"], json!([{"type": "text", "text": " is 4."}]));
        let expected = format!("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{text}");
        assert_eq!(last_prompt(&server, &fake).await, expected);
        assert_eq!(fake.requests().pop().unwrap().prompt.iter().filter(|&&id| id == 999).count(), 1);
    }
}

#[tokio::test]
async fn a_stored_response_is_joined_to_the_message_that_it_continued() {
    let database = Database::sqlite();
    let (server, fake) = database.serve("", &[]).await;
    fake.script([Step::Emit(server.encode("known.").await), Step::Eos]);
    let input = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is un"}]);
    let first = server.ok(RESPONSES, &json!({"input": input, "continue_final_message": true})).await;
    server.ok(RESPONSES, &json!({"input": "Why?", "previous_response_id": first["id"]})).await;
    assert!(last_prompt(&server, &fake).await.contains("It is unknown.<|im_end|>"));
    let (_, listed) = server.get(&format!("{RESPONSES}/{}/input_items", first["id"].as_str().unwrap())).await;
    assert_eq!(listed["data"].as_array().unwrap().len(), 2, "{listed}");
}

#[tokio::test]
async fn a_templates_reply_is_read_from_where_the_message_ends() {
    let all_text = json!({"content": " so</think>B", "finish": "stop"});
    let reasoning_first = json!({"reasoning": " so", "content": "B", "finish": "stop"});
    let from_start = json!({"reasoning": "so", "content": "B", "finish": "stop"});
    for (template, last, ending, expected) in [
        (OPENS_REASONING, json!({"content": "A "}), "[assistant]A", &all_text),
        (WRITES_REASONING, json!({"content": "A "}), "[assistant]A ", &all_text),
        (WRITES_REASONING, json!({"content": "A", "reasoning": "R"}), "<think>R</think>A", &all_text),
        (WRITES_REASONING, json!({"content": "<think>R</think>A"}), "<think>R</think>A", &all_text),
        (WRITES_REASONING, json!({"content": "Write <think>"}), "Write <think>", &all_text),
        (WRITES_REASONING, json!({"content": "<think>R"}), "[assistant]<think>R", &reasoning_first),
        (WRITES_REASONING, json!({"reasoning": "R"}), "[assistant]<think>R", &reasoning_first),
        (OPENS_REASONING, json!({"reasoning": "R"}), "[assistant]<think>\nR", &reasoning_first),
        (WRITES_REASONING, json!({"content": "<think>\n"}), "[assistant]<think>\n", &from_start),
        (OPENS_REASONING, json!({"content": ""}), "<|im_end|>[assistant]<think>", &from_start),
    ] {
        let (server, fake) = TestServer::fake(&["--chat-template", template]).await;
        assert_eq!(&parsed(&server, &fake, " so</think>B", &continuing(last.clone())).await, expected, "{last}");
        let prompt = last_prompt(&server, &fake).await;
        assert!(prompt.ends_with(ending), "{last}: {prompt}");
    }
}

#[tokio::test]
async fn harmony_continues_the_answer_or_the_reasoning() {
    let (server, fake) = TestServer::fake(&[tiny_model("parrot").to_str().unwrap()]).await;
    let answer = "<|end|><|start|>assistant<|channel|>final<|message|>";
    let text = continuing(json!({"reasoning": "R", "content": "A"}));
    assert_eq!(parsed(&server, &fake, " so", &text).await, json!({"content": " so", "finish": "stop"}));
    assert!(last_prompt(&server, &fake).await.ends_with(&format!("analysis<|message|>R{answer}A")));
    assert!(allows(&server, &fake, &with(text, json!({"thinking_token_budget": 0})), " so").await);

    let reasoning = continuing(json!({"reasoning": "R"}));
    fake.script([Step::Emit(server.encode(&format!(" so{answer}B")).await), Step::Eos]);
    let reply = crate::support::turn(&server, &reasoning).await;
    assert_eq!(reply, json!({"reasoning": " so", "content": "B", "finish": "stop"}));
    assert!(last_prompt(&server, &fake).await.ends_with("analysis<|message|>R"));
    let as_json = with(reasoning, json!({"response_format": {"type": "json_object"}}));
    assert!(allows(&server, &fake, &as_json, &format!(" so{answer}{{}}")).await);
    assert!(!allows(&server, &fake, &as_json, &format!(" so{answer}B")).await);
}

#[tokio::test]
async fn a_format_binds_the_answer_after_reasoning_that_is_continued() {
    let (server, fake) = TestServer::fake(&["--chat-template", WRITES_REASONING]).await;
    let body = with(continuing(json!({"content": "<think>R"})), json!({"response_format": {"type": "json_object"}}));
    assert!(allows(&server, &fake, &body, " so</think>\n\n{}").await);
    assert!(!allows(&server, &fake, &body, " so</think>\n\nB").await);
}

#[tokio::test]
async fn what_cannot_be_continued_is_refused() {
    let text = continuing(json!({"content": "A"}));
    let call = json!({"tool_calls": [{"id": "a", "function": {"name": "ping", "arguments": "{}"}}]});
    for model in ["llama3", "parrot"] {
        let (server, _) = TestServer::fake(&[tiny_model(model).to_str().unwrap()]).await;
        for (body, param) in [
            (with(text.clone(), json!({"response_format": {"type": "json_object"}})), "response_format"),
            (with(text.clone(), json!({"tools": tools(), "tool_choice": "required"})), "tool_choice"),
            (continuing(call.clone()), "messages"),
        ] {
            let (status, reply) = server.post(CHAT, &body).await;
            assert_eq!((status, &reply["error"]["param"]), (400, &json!(param)), "{reply}");
        }
    }
    let (server, _) = TestServer::fake(&["--chat-template", "{{ messages[0].content }}"]).await;
    let (status, reply) = server.post(CHAT, &text).await;
    assert!(status == 400 && reply.to_string().contains("cannot be continued"), "{reply}");
}
