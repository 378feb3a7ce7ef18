//! Plays a host: starts the server, speaks MCP to it, and runs the hook.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::Rig;

pub const LABEL: &str = "<background_subagent_result";

pub struct Server {
    pub child: Child,
    replies: BufReader<ChildStdout>,
    /// Messages that came while another was awaited.
    pub unread: Vec<Value>,
    /// Sent with each call.
    pub meta: Value,
    calls: u64,
}

impl Server {
    /// Its host is this process.
    pub fn start(rig: &Rig, client: &str, options: &[&str]) -> Self {
        Self::of(rig.command(&[&["mcp"], options].concat()), client)
    }

    /// Its host is a process of its own, which `timeout` plays.
    pub fn under_own_host(rig: &Rig) -> Self {
        let mut host = rig.program("timeout");
        host.args(["--foreground", "300", "subvisor", "mcp"]);
        Self::of(host, "test")
    }

    pub fn of(mut command: Command, client: &str) -> Self {
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut server = Self { child, replies, unread: Vec::new(), meta: json!({}), calls: 0 };
        let client = json!({"name": client, "version": "1"});
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
        assert_eq!(server.request("initialize", hello)["protocolVersion"], "2025-06-18");
        server.send(json!({"method": "notifications/initialized"}));
        server
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = json!("2.0");
        self.child.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn begin_request(&mut self, method: &str, params: Value) -> u64 {
        self.calls += 1;
        self.send(json!({"id": self.calls, "method": method, "params": params}));
        self.calls
    }

    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.begin_request(method, params);
        self.message(|message| message["id"] == id)["result"].take()
    }

    pub fn message(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(place) = self.unread.iter().position(&wanted) {
                return self.unread.remove(place);
            }
            let mut line = String::new();
            self.replies.read_line(&mut line).unwrap();
            self.unread.push(serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line:?}")));
        }
    }

    pub fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.begin_request("tools/call", json!({"name": tool, "arguments": arguments, "_meta": self.meta}))
    }

    pub fn cancel(&mut self, call: u64) {
        self.send(json!({"method": "notifications/cancelled", "params": {"requestId": call}}));
    }

    /// The reply's text, as an error where the tool says that it is one.
    pub fn finish(&mut self, call: u64) -> Result<String, String> {
        let reply = self.message(|message| message["id"] == call);
        let text = reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")).into();
        if reply["result"]["isError"] == true { Err(text) } else { Ok(text) }
    }

    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> String {
        let call = self.begin(tool, arguments);
        self.finish(call).unwrap()
    }

    #[track_caller]
    pub fn refusal(&mut self, tool: &str, arguments: Value) -> String {
        let call = self.begin(tool, arguments);
        self.finish(call).unwrap_err()
    }

    /// Plays a script in the background, and gives its id.
    #[track_caller]
    pub fn background(&mut self, script: &str) -> String {
        id_in(
            &self.call(
                "agent",
                json!({"prompt": script, "subagent_type": "scripted", "run_in_background": true}),
            ),
        )
    }

    #[track_caller]
    pub fn join(&mut self) -> String {
        self.call("task_join", json!({}))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn id_in(text: &str) -> String {
    text[text.find("t-").unwrap_or_else(|| panic!("no id in {text}"))..][..8].into()
}

#[track_caller]
pub fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in {text}");
}

pub fn event(name: &str) -> Value {
    json!({"hook_event_name": name, "session_id": "stale"})
}

impl Rig {
    /// The reason, if the hook blocks.
    #[track_caller]
    pub fn hook(&self, options: &[&str], event: Value) -> Option<String> {
        let ran = self.call_with_stdin(&[&["hook"], options].concat(), event.to_string()).ok();
        assert_eq!(ran.stderr, "");
        (!ran.stdout.is_empty()).then(|| {
            assert_fields!(ran.json(), {"decision": "block"});
            ran.json()["reason"].as_str().unwrap().into()
        })
    }
}
