//! A streaming parser for a Python string literal.
//!
//! LFM2.5's first templates escape nothing, and the model imitates them. So a quote ends the string only if it is
//! followed by punctuation that is valid at the string's position, which is always true of valid Python.

use super::scanner::Scanner;

/// A string's position within a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// Straight inside a call's parentheses, where a keyword is due.
    Keyword,
    /// After a keyword.
    Argument,
    /// Inside a list or a dict.
    Nested,
}

/// A string from its opening quote on.
pub(super) struct PythonString {
    quote: char,
    place: Place,
    /// Whether it has the prefix `r`, which turns escapes off.
    is_raw: bool,
    /// Whether it opened with three quotes.
    is_triple: bool,
    /// Whether nothing has followed the opening quote yet.
    is_at_start: bool,
    /// The first half of a surrogate pair, until the next character comes.
    high_surrogate: Option<u16>,
    /// The characters that have been decoded and not yet taken.
    text: String,
    state: State,
}

enum State {
    Text,
    Backslash,
    /// Inside a numeric escape. `spelled` is the text after the backslash so far.
    Number {
        spelled: String,
        radix: u32,
        digits_left: usize,
    },
    /// After a quote that may end the string. `held` is the whitespace since then, and any closing parenthesis.
    AfterQuote {
        held: String,
        has_parenthesis: bool,
    },
    /// After this many quotes in a string that needs three to end.
    Quotes(usize),
}

impl PythonString {
    pub(super) fn new(quote: char, place: Place, is_raw: bool) -> Self {
        Self {
            quote,
            place,
            is_raw,
            is_triple: false,
            is_at_start: true,
            high_surrogate: None,
            text: String::new(),
            state: State::Text,
        }
    }

    /// Consumes the available input. Returns the newly decoded text, and whether the string has ended.
    pub(super) fn read(&mut self, input: &mut Scanner) -> (String, bool) {
        let mut is_over = false;
        while !is_over && let Some(next) = input.peek() {
            is_over = self.step(next, input);
        }
        if is_over {
            self.end_surrogate_pair();
        }
        (std::mem::take(&mut self.text), is_over)
    }

    /// Called when the reply ends inside the string. Returns the rest of the string.
    pub(super) fn end(mut self) -> String {
        match std::mem::replace(&mut self.state, State::Text) {
            State::Backslash => self.push("\\"),
            State::Number { spelled, radix, .. } => self.end_short_number(&spelled, radix),
            State::Text | State::AfterQuote { .. } | State::Quotes(_) => {}
        }
        self.end_surrogate_pair();
        self.text
    }

    /// Reads the character `next`, or else changes to a state that will. Gives whether the string is over.
    fn step(&mut self, next: char, input: &mut Scanner) -> bool {
        let mut is_read = true;
        self.state = match std::mem::replace(&mut self.state, State::Text) {
            State::Text if next == self.quote && self.is_triple => State::Quotes(1),
            State::Text if next == self.quote => State::AfterQuote { held: String::new(), has_parenthesis: false },
            State::Text => {
                self.is_at_start = false;
                if next == '\\' { State::Backslash } else { self.push_character(next) }
            }
            State::Backslash => self.start_escape(next),
            State::Number { spelled, radix, digits_left } if next.is_digit(radix) => {
                let spelled = format!("{spelled}{next}");
                match digits_left - 1 {
                    0 => self.push_number(&spelled, radix),
                    digits_left => State::Number { spelled, radix, digits_left },
                }
            }
            State::Number { spelled, radix, .. } => {
                self.end_short_number(&spelled, radix);
                is_read = false;
                State::Text
            }
            State::AfterQuote { held, .. } if next == self.quote && self.is_at_start && held.is_empty() => {
                self.is_triple = true;
                State::Text
            }
            State::AfterQuote { mut held, has_parenthesis } => {
                // Code in a string often has `')`, so what follows a call's parenthesis is checked too.
                let may_end_call = next == ')' && !has_parenthesis && self.place != Place::Nested;
                if next.is_whitespace() || may_end_call {
                    held.push(next);
                    State::AfterQuote { held, has_parenthesis: has_parenthesis || may_end_call }
                } else if self.may_follow(next, has_parenthesis) {
                    input.put_back(if has_parenthesis { ")" } else { "" });
                    return true;
                } else {
                    self.push(&format!("{}{held}", self.quote));
                    self.is_at_start = false;
                    is_read = false;
                    State::Text
                }
            }
            State::Quotes(2) if next == self.quote => {
                input.next_if(|_| true);
                return true;
            }
            State::Quotes(count) if next == self.quote => State::Quotes(count + 1),
            State::Quotes(count) => {
                self.push(&self.quote.to_string().repeat(count));
                is_read = false;
                State::Text
            }
        };
        input.next_if(|_| is_read);
        false
    }

    /// Whether `next` can come after the string, or after the string and the call's closing parenthesis.
    fn may_follow(&self, next: char, has_parenthesis: bool) -> bool {
        let followers = match self.place {
            _ if has_parenthesis => ",]<",
            Place::Keyword => ",=",
            Place::Argument => ",",
            Place::Nested => ",:]})",
        };
        followers.contains(next)
    }

    /// Reads the character after a backslash.
    fn start_escape(&mut self, letter: char) -> State {
        let number = |radix, digits_left| State::Number { spelled: letter.into(), radix, digits_left };
        let character = match letter {
            _ if self.is_raw => None,
            '0'..='7' => return number(8, 2),
            'x' => return number(16, 2),
            'u' => return number(16, 4),
            'U' => return number(16, 8),
            '\n' => return State::Text,
            '\\' | '\'' | '"' => Some(letter),
            // Only JSON has this escape. Templates write lists and dicts as JSON.
            '/' if self.quote == '"' => Some(letter),
            'a' => Some('\x07'),
            'b' => Some('\x08'),
            'f' => Some('\x0c'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            'v' => Some('\x0b'),
            _ => None,
        };
        // Python keeps the backslash of an escape that it does not know.
        self.push(&character.map_or_else(|| format!("\\{letter}"), String::from));
        State::Text
    }

    /// Ends a numeric escape that has too few digits. That is valid for an octal escape; any other becomes plain text.
    fn end_short_number(&mut self, spelled: &str, radix: u32) {
        if radix == 8 {
            self.push_number(spelled, radix);
        } else {
            self.push(&format!("\\{spelled}"));
        }
    }

    fn push_number(&mut self, spelled: &str, radix: u32) -> State {
        let code = u32::from_str_radix(spelled.trim_start_matches(['x', 'u', 'U']), radix).unwrap_or(u32::MAX);
        match (self.high_surrogate, u16::try_from(code)) {
            (Some(high), Ok(low @ 0xdc00..0xe000)) => {
                self.high_surrogate = None;
                self.push(&String::from_utf16_lossy(&[high, low]));
            }
            (_, Ok(high @ 0xd800..0xdc00)) => {
                self.end_surrogate_pair();
                self.high_surrogate = Some(high);
            }
            _ => return self.push_character(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)),
        }
        State::Text
    }

    fn push_character(&mut self, character: char) -> State {
        self.push(character.encode_utf8(&mut [0; 4]));
        State::Text
    }

    fn push(&mut self, text: &str) {
        self.end_surrogate_pair();
        self.text += text;
    }

    /// Handles an unpaired high surrogate, which is not a valid character.
    fn end_surrogate_pair(&mut self) {
        if self.high_surrogate.take().is_some() {
            self.text.push(char::REPLACEMENT_CHARACTER);
        }
    }
}
