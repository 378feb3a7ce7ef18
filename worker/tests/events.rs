//! The parser of the `events` runner on hostile input. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make
//! a longer or another run.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use subvisor_worker::runner::{Event, translate_event};

const LINES: &[&str] = &[
    r#"{"type":"progress","text":"héllo\n"}"#,
    r#"{"type":"tool_call","id":"1","name":"read","input":{"path":["a",1.5,null]}}"#,
    r#"{"type":"tool_result","id":1,"output":"ok"}"#,
    r#"{"type":"usage","inputTokens":10,"outputTokens":2,"costUsd":0.25}"#,
    r#"{"type":"checkpoint","resume":"c"}"#,
    r#"{"type":"heartbeat"}"#,
    r#"{"type":"result","text":"done"}"#,
    r#"{"type":"error","message":"no","retryable":true}"#,
];
const PIECES: &[&str] = &[
    "{",
    "}",
    "[",
    "]",
    "\"",
    ":",
    ",",
    "\\",
    "\\u",
    "\\ud83d",
    "\\udc00",
    "\\u0000",
    "\0",
    "-",
    "1e308",
    "1e999",
    "18446744073709551616",
    "null",
    "true",
    "\"type\":",
    "\"text\":",
    "é",
    "😀",
];
const TYPES: &[&str] =
    &["progress", "tool_call", "tool_result", "usage", "checkpoint", "heartbeat", "result", "error"];
const FIELDS: &[&str] = &[
    "text",
    "id",
    "name",
    "input",
    "output",
    "inputTokens",
    "outputTokens",
    "costUsd",
    "resume",
    "message",
    "retryable",
];

fn mutated_line() -> impl Strategy<Value = String> {
    (select(LINES), vec((any::<Index>(), 0..4usize, select(PIECES)), 0..4)).prop_map(|(line, edits)| {
        let mut line: Vec<_> = line.chars().collect();
        for (at, removed, added) in edits {
            let at = at.index(line.len() + 1);
            line.splice(at..line.len().min(at + removed), added.chars());
        }
        line.into_iter().collect()
    })
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            inner.prop_map(|value| json!({"type": value}))
        ]
    })
}

/// An answer makes a run a success, so no other line may pass for one.
fn check(line: &str) -> Result<(), TestCaseError> {
    let event = translate_event(line);
    match serde_json::from_str::<Value>(line) {
        Ok(value) if matches!(event, Event::Answer(_)) => {
            prop_assert_eq!(&value["type"], "result");
            prop_assert_eq!(event, Event::Answer(value["text"].as_str().unwrap().into()));
        }
        Ok(_) => {}
        // Half a surrogate pair and a number out of range are forgiven; broken syntax is not.
        Err(_) if serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok() => {}
        Err(_) => prop_assert!(matches!(event, Event::Other | Event::Malformed(_)), "{event:?}"),
    }
    Ok(())
}

fn config() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_mutated_line_is_an_answer_only_if_it_says_so(line in mutated_line()) {
        check(&line)?;
    }

    #[test]
    fn random_bytes_are_no_event(bytes in vec(any::<u8>(), 0..100), opens_an_object: bool) {
        let line = format!("{}{}", if opens_an_object { "{" } else { "" }, String::from_utf8_lossy(&bytes));
        prop_assert_eq!(translate_event(&line), Event::Other);
    }

    #[test]
    fn a_known_type_is_never_passed_over_whatever_its_fields_hold(
        kind in select(TYPES),
        fields in vec((select(FIELDS), any_json()), 0..4),
    ) {
        let line = fields.into_iter().chain([("type", json!(kind))]).collect::<Value>().to_string();
        check(&line)?;
        prop_assert_ne!(translate_event(&line), Event::Other);
    }

    #[test]
    fn any_answer_arrives_unchanged(characters: Vec<char>) {
        let text = String::from_iter(characters);
        prop_assert_eq!(translate_event(&json!({"type": "result", "text": text}).to_string()), Event::Answer(text));
    }
}

#[test]
fn a_deeply_nested_input_is_one_call_and_no_stack_overflow() {
    let (open, close) = ("[".repeat(1 << 20), "]".repeat(1 << 20));
    let event = translate_event(&format!(r#"{{"type":"tool_call","name":"deep","input":{open}{close}}}"#));
    assert!(matches!(event, Event::ToolCall { name, .. } if name == "deep"));
}
