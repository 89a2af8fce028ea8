//! Reads the text of a Lark grammar into its rules.

use std::collections::HashMap;

use crate::grammar::client_lark::closed_at;

/// The nesting limit for groups and rule references, which bounds stack use.
pub(super) const MAX_DEPTH: usize = 200;
const COMMON: &str = r#"
DIGIT: /[0-9]/
HEXDIGIT: /[0-9a-fA-F]/
INT: /[0-9]+/
SIGNED_INT: /[+-]?[0-9]+/
DECIMAL: /[0-9]+\.[0-9]*|\.[0-9]+/
FLOAT: /[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
SIGNED_FLOAT: /[+-]?([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
SIGNED_NUMBER: /[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
LCASE_LETTER: /[a-z]/
UCASE_LETTER: /[A-Z]/
LETTER: /[a-zA-Z]/
WORD: /[a-zA-Z]+/
CNAME: /[_a-zA-Z][_a-zA-Z0-9]*/
WS_INLINE: /[ \t]+/
WS: /[ \t\f\r\n]+/
CR: /\r/
LF: /\n/
NEWLINE: /(\r?\n)+/
"#;

#[derive(Clone, PartialEq)]
pub(super) enum Node {
    Pattern(String),
    Name(String),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    /// A repeated node, its quantifier, and whether the quantifier allows zero repetitions.
    Repeat(Box<Node>, String, bool),
}

#[derive(Default)]
pub(super) struct Rules {
    pub named: HashMap<String, Node>,
    pub ignored: Vec<Node>,
}

impl Rules {
    pub(super) fn parse(source: &str) -> Result<Self, String> {
        let mut rules = Self::default();
        let mut text = Text(source);
        let mut statements = || {
            while text.skip_lines() {
                rules.statement(&mut text)?;
            }
            Ok(())
        };
        statements().map_err(|cause: String| {
            format!("line {}: {cause}", 1 + source[..source.len() - text.0.len()].matches('\n').count())
        })?;
        Ok(rules)
    }

    fn statement(&mut self, text: &mut Text<'_>) -> Result<(), String> {
        if text.eat("%ignore") {
            self.ignored.push(text.choice(0)?);
        } else if text.eat("%import") {
            text.expect("common")?;
            let mut common = Self::parse(COMMON)?.named;
            let is_list = text.eat("(");
            while text.eat(".") || (is_list && !text.eat(")")) {
                let name = text.name()?;
                let node = common.remove(name).ok_or_else(|| format!("`common.{name}` is not supported"))?;
                self.named.insert(if text.eat("->") { text.name()? } else { name }.into(), node);
                text.eat(",");
            }
        } else {
            // Skip these prefixes. Like a priority, they affect the parse tree but not the language.
            _ = (text.eat("!"), text.eat("?"));
            let name = text.name()?;
            text.eat(".").then(|| text.name()).transpose()?;
            text.expect(":")?;
            self.named.insert(name.into(), text.choice(0)?);
        }
        if text.is_at_line_end() { Ok(()) } else { Err(text.unexpected()) }
    }
}

/// What is left to read.
struct Text<'a>(&'a str);

impl<'a> Text<'a> {
    fn skip_blanks(&mut self) {
        self.0 = self.0.trim_start_matches([' ', '\t', '\r']);
        if self.0.starts_with("//") || self.0.starts_with('#') {
            self.0 = &self.0[self.0.find('\n').unwrap_or(self.0.len())..];
        }
    }

    /// False at the end of the text.
    fn skip_lines(&mut self) -> bool {
        while self.eat("\n") {}
        !self.0.is_empty()
    }

    fn is_at_line_end(&mut self) -> bool {
        self.skip_blanks();
        self.0.is_empty() || self.0.starts_with('\n')
    }

    fn eat(&mut self, mark: &str) -> bool {
        self.skip_blanks();
        self.0.strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, mark: &str) -> Result<(), String> {
        if self.eat(mark) { Ok(()) } else { Err(format!("expected `{mark}`; {}", self.unexpected())) }
    }

    fn unexpected(&self) -> String {
        format!("`{:.20}` is not supported here", self.0.lines().next().unwrap_or(""))
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|character| !belongs(character)).unwrap_or(self.0.len()));
        taken
    }

    fn name(&mut self) -> Result<&'a str, String> {
        self.skip_blanks();
        Some(self.take_while(|c| c.is_ascii_alphanumeric() || c == '_'))
            .filter(|name| !name.is_empty())
            .ok_or_else(|| self.unexpected())
    }

    fn number(&mut self) -> Option<usize> {
        self.skip_blanks();
        self.take_while(|character| character.is_ascii_digit()).parse().ok()
    }

    /// Up to the next `end` that has no backslash before it.
    fn quoted(&mut self, end: char) -> Result<&'a str, String> {
        let len = closed_at(self.0, end);
        let (inside, rest) = self.0.split_at(len.ok_or_else(|| format!("a `{end}` is not closed"))?);
        self.0 = &rest[1..];
        Ok(inside)
    }

    fn choice(&mut self, depth: usize) -> Result<Node, String> {
        if depth > MAX_DEPTH {
            return Err("its groups are nested too deeply".into());
        }
        let mut options = Vec::new();
        loop {
            let mut items = Vec::new();
            while !self.is_at_line_end() && !self.0.starts_with(['|', ')', ']']) {
                if self.eat("->") { _ = self.name()? } else { items.push(self.repeated(depth)?) }
            }
            options.push(Node::Sequence(items));
            let mut ahead = Self(self.0);
            if !(ahead.skip_lines() && ahead.eat("|")) {
                return Ok(Node::Choice(options));
            }
            *self = ahead;
        }
    }

    fn repeated(&mut self, depth: usize) -> Result<Node, String> {
        let node = self.atom(depth)?;
        let (least, most) = if self.eat("?") {
            (0, Some(1))
        } else if self.eat("*") {
            (0, None)
        } else if self.eat("+") {
            (1, None)
        } else if self.eat("~") {
            let least = self.number().ok_or_else(|| self.unexpected())?;
            (least, if self.eat("..") { self.number() } else { Some(least) })
        } else if self.eat("{") {
            let least = self.number().unwrap_or(0);
            let most = if self.eat(",") { self.number() } else { Some(least) };
            self.expect("}").map(|()| (least, most))?
        } else {
            return Ok(node);
        };
        let most = most.map_or(String::new(), |most| most.to_string());
        Ok(Node::Repeat(Box::new(node), format!("{{{least},{most}}}"), least == 0))
    }

    fn atom(&mut self, depth: usize) -> Result<Node, String> {
        for (open, close, quantifier) in [("(", ")", ""), ("[", "]", "?")] {
            if self.eat(open) {
                let inner = self.choice(depth + 1)?;
                return self
                    .expect(close)
                    .map(|()| Node::Repeat(Box::new(inner), quantifier.into(), !quantifier.is_empty()));
            }
        }
        let pattern = if self.eat("/") {
            self.quoted('/')?.to_owned()
        } else if self.eat("\"") {
            let text = self.literal()?;
            if self.0.trim_start_matches(' ').starts_with("..") {
                self.expect("..").and_then(|()| self.expect("\""))?;
                format!("[{text}-{}]", self.literal()?)
            } else {
                text
            }
        } else {
            return Ok(Node::Name(self.name()?.into()));
        };
        Ok(Node::Pattern(format!("(?{}:{pattern})", self.take_while(|flag| "imsux".contains(flag)))))
    }

    /// The rest of a string, as a pattern.
    fn literal(&mut self) -> Result<String, String> {
        let json = format!("\"{}\"", self.quoted('"')?.replace('\t', "\\t"));
        let text: String = serde_json::from_str(&json).map_err(|_| format!("{json:.40} has a bad escape"))?;
        let spell = |c: char| if c.is_ascii_alphanumeric() { c.into() } else { format!("\\x{{{:x}}}", u32::from(c)) };
        Ok(text.chars().map(spell).collect())
    }
}
