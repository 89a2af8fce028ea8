//! Calls that each stand between markers of their own, inside a section for all of them. DeepSeek and Kimi write these.
//!
//! Their arguments are JSON, which is passed on as the model wrote it.

use hilt_protocol::conversation::Tool;
use hilt_protocol::reply::Part;

use super::Ending;
use super::call_reader::{CallReader, write_arguments};
use super::json::Nesting;
use super::scanner::{Scanner, Start};

/// The type of every call, which DeepSeek V3 writes where later models write the name.
const CALL_TYPE: &str = "function";
const FENCE: &str = "```";
/// The prefix of Kimi's call ids.
pub(super) const ID_PREFIX: &str = "functions.";

/// The markers of one call.
pub(super) struct CallMarkers {
    pub(super) open: &'static str,
    pub(super) separator: &'static str,
    pub(super) close: &'static str,
    pub(super) layout: Layout,
}

/// What a call has before and after its separator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// The name, and the arguments.
    Name,
    /// An id of the form `functions.NAME:INDEX`, and the arguments.
    Id,
    /// The word `function`, and the name with the arguments in a Markdown code block below it.
    Fenced,
}

impl CallMarkers {
    pub(super) fn all(&self) -> [&'static str; 3] {
        [self.open, self.separator, self.close]
    }

    /// The markup before the name or the id, that between it and the arguments, and that after them.
    pub(super) fn frame(&self) -> [String; 3] {
        let Self { open, separator, close, layout } = *self;
        match layout {
            Layout::Name | Layout::Id => [open.into(), separator.into(), close.into()],
            Layout::Fenced => {
                [format!("{open}{CALL_TYPE}{separator}"), format!("\n{FENCE}json\n"), format!("\n{FENCE}{close}")]
            }
        }
    }
}

/// The id by which Kimi knows a call of the function `name`.
pub(crate) fn indexed_id(name: &str, index: usize) -> String {
    format!("{ID_PREFIX}{name}:{index}")
}

/// A call from its opening marker on. Whitespace may stand between any of its parts.
pub(super) struct DelimitedCall {
    markers: &'static CallMarkers,
    /// The name or the id, as far as it has been read.
    head: String,
    state: State,
}

enum State {
    Head,
    /// After the head and the whitespace held here. This is a call only if the separator comes next.
    AfterHead(String),
    /// After `function` and the separator. This is the name so far.
    NameAfterType(String),
    /// The call has begun, and a code block may open.
    BeforeArguments,
    /// After the opening fence, where its language is named.
    Language,
    Object(Nesting),
    /// Holds the text so far of arguments that are not a JSON object.
    OtherArguments(String),
    /// After the object, where a code block may close.
    AfterArguments,
}

impl DelimitedCall {
    pub(super) fn new(markers: &'static CallMarkers) -> Self {
        Self { markers, head: String::new(), state: State::Head }
    }

    /// The function that the head names. A model may leave out either end of an id.
    fn name(&self) -> &str {
        if self.markers.layout != Layout::Id {
            return &self.head;
        }
        let name = self.head.strip_prefix(ID_PREFIX).unwrap_or(&self.head);
        let indexed = name.rsplit_once(':').filter(|(_, index)| index.bytes().all(|byte| byte.is_ascii_digit()));
        indexed.map_or(name, |(name, _)| name)
    }

    fn begin(&self, parts: &mut Vec<Part>) -> State {
        Part::ToolCall { name: self.name().into(), arguments: String::new() }.append_to(parts);
        State::BeforeArguments
    }
}

/// Reads more of a word, and the whitespace before it. Gives `None` until the word is over.
fn read_word(word: &mut String, input: &mut Scanner) -> Option<()> {
    if word.is_empty() {
        input.take_while(char::is_whitespace);
    }
    *word += &input.take_while(Tool::is_name_character);
    input.peek().map(drop)
}

/// Appends arguments that are not an object. Some models quote the object, or write nothing for an empty one.
fn write_other_arguments(text: &str, parts: &mut Vec<Part>) {
    let text = text.trim().trim_end_matches(FENCE).trim_end();
    let unquoted = serde_json::from_str::<String>(text);
    match unquoted.as_deref().unwrap_or(text) {
        "" | "null" => write_arguments("{}", parts),
        other => write_arguments(other, parts),
    }
}

impl CallReader for DelimitedCall {
    fn read(&mut self, input: &mut Scanner, parts: &mut Vec<Part>) -> Option<String> {
        let CallMarkers { separator, close, layout, .. } = *self.markers;
        loop {
            self.state = match &mut self.state {
                State::Head => {
                    read_word(&mut self.head, input)?;
                    State::AfterHead(String::new())
                }
                State::AfterHead(spaces) => {
                    *spaces += &input.take_while(char::is_whitespace);
                    match input.start(&[separator]) {
                        Start::Unknown => return None,
                        Start::Other(_) => return Some(format!("{}{spaces}", self.head)),
                        // DeepSeek's models mix up the layouts of their generations, so both are read.
                        Start::Marker(_) if layout != Layout::Id && self.head == CALL_TYPE => {
                            State::NameAfterType(String::new())
                        }
                        Start::Marker(_) if self.name().is_empty() => return Some(std::mem::take(&mut self.head)),
                        Start::Marker(_) => self.begin(parts),
                    }
                }
                State::NameAfterType(name) => {
                    read_word(name, input)?;
                    if !name.is_empty() {
                        self.head = std::mem::take(name);
                    }
                    self.begin(parts)
                }
                State::BeforeArguments => {
                    input.take_while(char::is_whitespace);
                    match input.start(&[FENCE]) {
                        Start::Unknown => return None,
                        Start::Marker(_) => State::Language,
                        Start::Other('{') => State::Object(Nesting::default()),
                        Start::Other(_) => State::OtherArguments(String::new()),
                    }
                }
                State::Language => {
                    input.take_while(char::is_alphabetic);
                    input.peek()?;
                    State::BeforeArguments
                }
                State::Object(nesting) => {
                    // Outside a string, `<` or a backtick starts the closing markup, so the model has left a brace
                    // unclosed.
                    if !nesting.in_string && "<`".contains(input.peek()?) {
                        State::AfterArguments
                    } else {
                        let character = input.next_if(|_| true)?;
                        nesting.push(character);
                        write_arguments(character.encode_utf8(&mut [0; 4]), parts);
                        if nesting.depth > 0 {
                            continue;
                        }
                        State::AfterArguments
                    }
                }
                State::OtherArguments(text) => {
                    let (more, end) = input.until(&[close]);
                    *text += &more;
                    end?;
                    write_other_arguments(text, parts);
                    return Some(String::new());
                }
                State::AfterArguments => {
                    input.take_while(char::is_whitespace);
                    return (!matches!(input.start(&[FENCE]), Start::Unknown)).then(String::new);
                }
            };
        }
    }

    fn end(&mut self, ending: Ending, _: &mut Scanner, parts: &mut Vec<Part>) -> String {
        if ending == Ending::CutShort {
            return String::new();
        }
        match &mut self.state {
            State::Head | State::AfterHead(_) => return std::mem::take(&mut self.head),
            State::NameAfterType(name) if !name.is_empty() => {
                Part::ToolCall { name: std::mem::take(name), arguments: "{}".into() }.append_to(parts);
            }
            State::BeforeArguments | State::Language => write_arguments("{}", parts),
            State::OtherArguments(text) => write_other_arguments(text, parts),
            State::NameAfterType(_) | State::Object(_) | State::AfterArguments => {}
        }
        String::new()
    }
}
