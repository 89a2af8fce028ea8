//! What each keyword of a JSON schema allows. `e2e/test_structured.py` has the schemas that Pydantic and Zod write.

use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::support::{CHAT, allows, chat};

pub(crate) fn asking(schema: &Value, strict: bool) -> Value {
    let format = json!({"name": "answer", "schema": schema, "strict": strict});
    chat(json!({"response_format": {"type": "json_schema", "json_schema": format}}))
}

/// Each case is a schema, the values that it allows, and those that it does not.
async fn check(strict: bool, cases: Value) {
    let (server, fake) = TestServer::fake(&[]).await;
    for case in cases.as_array().unwrap() {
        for (values, expected) in [(&case[1], true), (&case[2], false)] {
            for value in values.as_array().unwrap() {
                let allowed = allows(&server, &fake, &asking(&case[0], strict), &value.to_string()).await;
                assert_eq!(allowed, expected, "{value} for {}", case[0]);
            }
        }
    }
}

#[tokio::test]
async fn scalars() {
    let cases = json!([
        [{"type": ["integer", "null"], "minimum": -2, "exclusiveMaximum": 10}, [-2, 9, null], [-3, 10, 1.5, "1"]],
        [{"type": "number", "minimum": 0, "exclusiveMinimum": true, "maximum": 1.7e308}, [0.5, 12], [0, -1]],
        [{"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}, [-9_000_000_000_000_000_000_i64, 0], [u64::MAX]],
        [{"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0, 0.51]],
        [{"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.5, -1.01], [-1]],
        [{"allOf": [{"type": "integer", "multipleOf": 2}, {"multipleOf": 3}]}, [6, -12], [2, 3]],
        [{"enum": ["a", "bb", 1, 5, [1], {"a": null}], "minLength": 2, "maximum": 3}, ["bb", 1, [1], {"a": null}], ["a", 5, []]],
        [{"allOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [2], [1, 3]],
        [{"type": "string", "minLength": 2, "maxLength": 3.0}, ["\"\n", "🦀é"], ["a", "abcd"]],
        [{"type": "string", "pattern": "b+|^x$"}, ["abc", "x", "\nb\""], ["xx", ""]],
        [{"type": "string", "pattern": "^[^a]\\d\\/$"}, ["\"1/", "\u{1}2/", "\\3/"], ["a1/", "b٣/"]],
        [{"type": "string", "pattern": "^(?!\\.)(?!.*\\.\\.)(?=.*a)[a-c.]+$"}, ["a.b"], [".a", "a..b", "b"]],
        [{"type": "string", "pattern": "^[&&~~a[\\]+--]+[^]$"}, ["a&~[],-\n"], ["bb"]],
        [{"type": "string", "pattern": "^[a-z&&[^b]]$"}, ["a"], ["b"]],
        [{"type": "number", "minimum": 0, "maximum": 1}, [1e-7, 2.5e-12], [1e21, -1e-7]],
        [{"type": "number", "minimum": 0.5, "maximum": 1}, [0.7], [1e-7]],
        [{"type": "string", "format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]],
        [{"type": "string", "format": "date-time", "pattern": "^2024"}, ["2024-01-31T23:59:59.5Z"], ["2025-01-01T00:00:00Z", "2024"]],
        [{"type": "string", "format": "time", "pattern": "^\\d\\d:\\d\\d$"}, ["10:30"], ["10"]],
        [{"type": "string", "format": "duration"}, ["P1Y2M", "PT5S", "P2W"], ["P", "PT", "P1S"]],
        [{"type": "string", "format": "ipv6"}, ["::", "::1", "1:2:3:4:5:6:7:8", "a::b:c"], ["1::2::3", "1:2"]],
        [{"type": "string", "format": "uri"}, ["https://a.b:1/c?d=%20#e", "urn:x:y"], ["/a", "http://a b"]],
        [{"type": "string", "format": "email"}, ["a.b+c@d-e.f"], ["a", "a@", "a..b@c"]],
        [{"type": "string", "format": "path"}, ["/tmp/a b"], [1]],
        [{"type": "string", "format": "uuid4"}, ["any text"], [1]],
    ]);
    check(true, cases).await;
}

#[tokio::test]
async fn arrays_and_objects() {
    let integer = json!({"type": "integer"});
    let two = json!({"a": integer, "b": integer});
    let cases = json!([
        [{"type": "array", "prefixItems": [integer, {"const": "x"}], "items": false, "minItems": 1}, [[1], [1, "x"]], [[], [1, 2], [1, "x", 3]]],
        [{"type": "array", "items": [{"const": 0}], "additionalItems": integer, "minItems": 3, "maxItems": 4}, [[0, 1, 2], [0, 1, 2, 3]], [[0, 1], [1, 1, 1], [0, 1, 2, 3, 4]]],
        [{"type": "array", "uniqueItems": true, "maxItems": 1}, [[], [1]], [[1, 2]]],
        [{"properties": two, "required": ["b"]}, [{"b": 1}, {"a": 1, "b": 2, "c": []}, 3], [{"a": 1}, {"b": 1, "a": 2}, {"b": "x"}]],
        [{"type": "object", "properties": {"a": false, "b": {"not": {}}}}, [{}, {"c": 1}], [{"a": 1}, {"b": 1}]],
        [{"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": integer}, [{"a": 1, "é": 2}], [{"a": "1"}]],
        [{"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": integer}, [{}, {"y": 1}], [{"z": 1}, {"x": "1"}]],
        [{"type": "object", "propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}, {"d": 1}]],
        [
            {"type": "object", "patternProperties": {"^a": integer, "b$": {"minimum": 5}}, "additionalProperties": false},
            [{"ab": 5, "ax": 1, "xb": "s"}], [{"ab": 4}, {"ab": "s"}, {"x": 1}],
        ],
        [{"type": "object", "minProperties": 1, "maxProperties": 2}, [{"a": 1}, {"a": 1, "b": 2}], [{}, {"a": 1, "b": 2, "c": 3}]],
        [{"type": "object", "properties": two, "minProperties": 1}, [{"b": 1}, {"c": 1}, {"a": 1, "b": 1}], [{}]],
        [{"type": "object", "properties": two, "maxProperties": 1}, [{}, {"b": 1}, {"c": 1}], [{"a": 1, "b": 1}, {"a": 1, "c": 1}]],
    ]);
    check(true, cases).await;
}

#[tokio::test]
async fn references_and_combinations() {
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let cases = json!([
        [{"type": "array", "items": {"$ref": "#", "maxItems": 1}}, [[[], [[]]]], [[[[], []]], [1]]],
        [{"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": {"$ref": "#n"}, "d": {"$anchor": "n", "const": 1}}}, [1], [2]],
        [{"$ref": "item", "$defs": {"x": {"const": 1}, "y": {"$id": "https://a.test/item", "$ref": "#/$defs/x", "$defs": {"x": {"const": 2}}}}}, [2], [1]],
        [
            {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}, {"type": "null"}], "$defs": {"cat": pet("cat"), "dog": pet("dog")}},
            [{"kind": "dog"}, null], [{"kind": "eel"}],
        ],
        [{"type": "object", "properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}]],
        // No finite value has the first option, so the model must not be led into it.
        [{"anyOf": [{"$ref": "#/$defs/a"}, {"const": 1}], "$defs": {"a": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}}}}, [1], [[[]]]],
    ]);
    check(true, cases).await;
}

#[tokio::test]
async fn a_string_may_use_any_of_jsons_escapes_but_cannot_hide_a_name_behind_them() {
    let (server, fake) = TestServer::fake(&[]).await;
    let body = asking(&json!({"properties": {"a": {"type": "string", "maxLength": 3}}}), true);
    for (reply, expected) in
        [(r#"{"a": "\u00e9\/\ud83e\udd80"}"#, true), (r#"{"a": "\ud83e"}"#, false), (r#"{"\u0061": 1}"#, false)]
    {
        assert_eq!(allows(&server, &fake, &body, reply).await, expected, "{reply}");
    }
}

#[tokio::test]
async fn what_cannot_be_enforced_is_refused_by_its_path_if_strict_and_left_out_if_not() {
    let (server, fake) = TestServer::fake(&[]).await;
    for (schema, cause, value) in [
        (
            json!({"type": "array", "uniqueItems": true}),
            "at #/properties/a, no grammar can enforce `uniqueItems`",
            json!([1]),
        ),
        (json!({"not": {"const": 1}}), "`not`", json!(2)),
        (json!({"type": "object", "dependentRequired": {"x": ["y"]}}), "`dependentRequired`", json!({})),
        (json!({"type": "string", "pattern": "a(?!b)"}), "look-around", json!("a")),
        (json!({"type": "string", "pattern": "(a)\\1"}), "backreferences", json!("aa")),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "two options of a `oneOf`", json!(1.5)),
    ] {
        let schema = json!({"properties": {"a": schema, "b": {"const": 1}}, "required": ["a", "b"]});
        let (status, refusal) = server.post(CHAT, &asking(&schema, true)).await;
        assert!(status == 400 && refusal["error"]["message"].as_str().unwrap().contains(cause), "{refusal}");
        for (b, expected) in [(1, true), (2, false)] {
            let reply = json!({"a": value, "b": b}).to_string();
            assert_eq!(allows(&server, &fake, &asking(&schema, false), &reply).await, expected, "{reply} for {schema}");
        }
    }
}

#[tokio::test]
async fn a_schema_inside_lark_is_enforced() {
    let (server, fake) = TestServer::fake(&[]).await;
    let lark = "start: \"%json\" item+ # A comment's \"quote.\nitem: %json {\"type\": \"array\", \"items\": {\"const\": 1}} /;+/";
    let body = chat(json!({"response_format": {"type": "lark", "lark": lark}}));
    assert!(allows(&server, &fake, &body, "%json[1, 1];[];").await);
    assert!(!allows(&server, &fake, &body, "%json[2];").await);
}

#[tokio::test]
async fn without_strict_the_forms_that_pydantic_and_zod_write_are_allowed() {
    let cases = json!([
        [{"type": "string", "format": "duration"}, ["PT1.5S", "PT1H30S", "P1Y35D", "-PT1H"], ["P", "P1DT", "1S"]],
        [{"type": "string", "format": "uri"}, ["https://a.b/Köln?x[]=1"], ["/a", "http://a b"]],
        [{"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]],
    ]);
    check(false, cases).await;
}
