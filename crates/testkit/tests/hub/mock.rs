//! A hub on a loopback port that can be told to fail. It writes HTTP by hand, so that it can cut a body at any byte.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use hilt_testkit::tiny_model;
use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::support::files_in;

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub(super) const ERROR_PAGE: &str = "<!DOCTYPE html><html><h1>403 ERROR</h1>Request blocked.</html>";

/// What goes wrong with one answer.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// An error page, with this status.
    Page(u16),
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// Nothing more is sent after this many bytes of the body.
    Stall(usize),
    /// There is no answer at all.
    Silence,
    /// The last byte is wrong.
    Corrupt,
    /// The whole file is sent, whatever range was asked for.
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) authorization: Option<String>,
    pub(super) offset: usize,
    /// Whether it came to the storage service, which has a port of its own, and not to the hub.
    pub(super) is_to_storage: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) files: BTreeMap<String, Vec<u8>>,
    pub(super) commit: String,
    /// If set, the hub refuses requests without it.
    pub(super) token: Option<&'static str>,
    /// As a mirror may, it serves weights itself and gives ETags that only look like hashes.
    pub(super) is_mirror: bool,
    pub(super) is_down: bool,
    pub(super) requests: Vec<Request>,
    faults: BTreeMap<(String, String), VecDeque<Fault>>,
    storage: String,
}

/// Serves the tiny `llama3` as `org/model`.
pub(super) struct Hub {
    pub(super) endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub(super) fn start() -> Self {
        let state = State { commit: COMMIT.into(), files: files_in(&tiny_model("llama3")), ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let storage = listen(Arc::clone(&state), true);
        state.lock().unwrap().storage = storage;
        Self { endpoint: listen(Arc::clone(&state), false), state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Spoils the next answers to `method` for `file`, one for each fault.
    pub(super) fn fail(&self, method: &str, file: &str, faults: &[Fault]) {
        self.state().faults.insert((method.into(), file.into()), faults.iter().copied().collect());
    }

    pub(super) fn etag(&self, file: &str) -> String {
        self.state().etag(file)
    }

    /// The files whose bytes were asked for since the last call, each with the offset that was asked for.
    pub(super) fn take_downloads(&self) -> Vec<(String, usize)> {
        let mut state = self.state();
        let requests = std::mem::take(&mut state.requests);
        let download = |request: Request| {
            let file = file_of(&request.path)?;
            let is_download = request.method == "GET" && request.is_to_storage == state.is_in_storage(file);
            is_download.then(|| (file.to_owned(), request.offset))
        };
        requests.into_iter().filter_map(download).collect()
    }
}

fn listen(state: Arc<Mutex<State>>, is_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = Arc::clone(&state);
            std::thread::spawn(move || serve(stream, &state, is_storage));
        }
    });
    address
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, is_to_storage: bool) -> Option<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let mut words = lines.first()?.split(' ');
    let request = Request {
        method: words.next()?.into(),
        path: words.next()?.into(),
        authorization: header("authorization: ").map(Into::into),
        offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        is_to_storage,
    };
    let Answer { status, headers, mut body, fault } = state.lock().unwrap().answer(&request)?;

    let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
    if let Some(Fault::Cut(len) | Fault::Stall(len)) = fault {
        body.truncate(len);
    }
    if !matches!(fault, Some(Fault::Silence)) {
        stream.write_all(head.as_bytes()).ok()?;
        stream.write_all(if request.method == "HEAD" { &[] } else { &body }).ok()?;
    }
    if let Some(Fault::Stall(_) | Fault::Silence) = fault {
        // This returns when the client gives up.
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Answer {
    fn new(status: u16, headers: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: headers.into(), body: body.into(), fault: None }
    }
}

/// The file in `/org/model/resolve/REVISION/FILE`.
fn file_of(path: &str) -> Option<&str> {
    Some(path.strip_prefix("/org/model/resolve/")?.split_once('/')?.1)
}

impl State {
    fn is_in_storage(&self, file: &str) -> bool {
        (file.ends_with(".safetensors") || file.ends_with(".gguf")) && !self.is_mirror
    }

    fn etag(&self, file: &str) -> String {
        let bytes = &self.files[file];
        let hash = if self.is_mirror {
            Sha1::digest(file).to_vec()
        } else if self.is_in_storage(file) {
            Sha256::digest(bytes).to_vec()
        } else {
            Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize().to_vec()
        };
        hash.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn answer(&mut self, request: &Request) -> Option<Answer> {
        if self.is_down {
            return None;
        }
        self.requests.push(request.clone());
        let expected = self.token.map(|token| format!("Bearer {token}"));
        if !request.is_to_storage && expected.is_some() && request.authorization != expected {
            return Some(Answer::new(401, "", ERROR_PAGE));
        }
        if let Some(rest) = request.path.strip_prefix("/org/renamed/") {
            return Some(Answer::new(307, &format!("location: /org/model/{rest}\r\n"), ""));
        }
        if let Some(folder) = request.path.strip_prefix(&format!("/api/models/org/model/tree/{}/", self.commit)) {
            let paths = self.files.keys().filter(|path| path.starts_with(folder));
            let entries: Vec<_> = paths.map(|path| json!({"type": "file", "path": path})).collect();
            return Some(Answer::new(if entries.is_empty() { 404 } else { 200 }, "", json!(entries).to_string()));
        }
        if request.path.starts_with("/api/models/org/model/revision/") {
            let siblings = Vec::from_iter(self.files.keys().map(|path| json!({"rfilename": path})));
            return Some(Answer::new(200, "", json!({"sha": self.commit, "siblings": siblings}).to_string()));
        }
        Some(match file_of(&request.path) {
            Some(file) => self.answer_for_file(request, file),
            None => Answer::new(404, "x-error-code: RepoNotFound\r\n", ERROR_PAGE),
        })
    }

    fn answer_for_file(&mut self, request: &Request, file: &str) -> Answer {
        let commit = format!("x-repo-commit: {}\r\n", self.commit);
        let Some(mut body) = self.files.get(file).cloned() else {
            return Answer::new(404, &format!("{commit}x-error-code: EntryNotFound\r\n"), ERROR_PAGE);
        };
        let etag = self.etag(file);
        if self.is_in_storage(file) && !request.is_to_storage {
            let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\n", body.len());
            return Answer::new(
                302,
                &format!("{commit}{linked}location: {}{}\r\n", self.storage, request.path),
                "Moved",
            );
        }

        let fault = self.faults.get_mut(&(request.method.clone(), file.into())).and_then(VecDeque::pop_front);
        match fault {
            Some(Fault::Page(status)) => return Answer::new(status, "retry-after: 0\r\n", ERROR_PAGE),
            Some(Fault::Corrupt) => *body.last_mut().unwrap() ^= 1,
            _ => {}
        }
        let mut headers = if request.is_to_storage { String::new() } else { format!("{commit}etag: W/\"{etag}\"\r\n") };
        if request.offset == 0 || matches!(fault, Some(Fault::IgnoreRange)) {
            return Answer { status: 200, headers, body, fault };
        }
        if request.offset >= body.len() {
            return Answer::new(416, "", ERROR_PAGE);
        }
        headers += &format!("content-range: bytes {}-{}/{}\r\n", request.offset, body.len() - 1, body.len());
        Answer { status: 206, headers, body: body.split_off(request.offset), fault }
    }
}
