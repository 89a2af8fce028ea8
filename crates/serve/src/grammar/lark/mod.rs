//! A custom tool's Lark grammar, as one regular expression.
//!
//! Models write a tool's text inside a JSON string, where llguidance can enforce a pattern but not a grammar. Lists
//! become loops, and nesting is unrolled as deep as fits, so whatever matches the pattern is in the grammar.

mod loops;
mod syntax;

use self::syntax::{MAX_DEPTH, Node, Rules};

const MAX_PATTERN_BYTES: usize = 48 << 10;
const MAX_RECURSION: usize = 16;
/// The limit on name lookups in one expansion. A rule that matches nothing adds no bytes, so the size limit alone does
/// not bound the time.
const MAX_LOOKUPS: usize = 200_000;

pub(super) fn to_regex(source: &str) -> Result<String, String> {
    let mut rules = Rules::parse(source)?;
    rules.named = rules.named.into_iter().map(|(name, rule)| (name.clone(), loops::rewrite(&name, rule))).collect();
    let mut best = Err("it matches no text".to_owned());
    for recursion in 1..=MAX_RECURSION {
        let mut expansion = Expansion { rules: &rules, recursion, path: Vec::new(), lookups: 0, was_cut: false };
        match expansion.whole() {
            Ok(pattern) => best = pattern.ok_or_else(|| "it matches no text".into()),
            Err(cause) => return best.map_err(|_| cause),
        }
        if !expansion.was_cut {
            break;
        }
    }
    best
}

struct Expansion<'a> {
    rules: &'a Rules,
    /// How many times a rule may be within itself, its outermost use included.
    recursion: usize,
    path: Vec<&'a str>,
    lookups: usize,
    was_cut: bool,
}

/// `None` matches nothing.
type Expanded = Result<Option<String>, String>;

impl<'a> Expansion<'a> {
    fn whole(&mut self) -> Expanded {
        let ignored = self.rules.ignored.iter().filter_map(|node| self.expand(node, "", 0).transpose());
        let ignored = ignored.collect::<Result<Vec<_>, _>>()?.join("|");
        // Allow ignored text at most once between tokens. Unlimited repetition would let a model stall.
        let gap = if ignored.is_empty() { ignored } else { format!("(?:{ignored})?") };
        Ok(self.rule("start", &gap, 0)?.map(|start| gap + &start))
    }

    /// `gap` may follow each token.
    fn rule(&mut self, name: &'a str, gap: &str, depth: usize) -> Expanded {
        let node = self.rules.named.get(name).ok_or_else(|| format!("`{name}` is not defined"))?;
        self.lookups += 1;
        if self.path.iter().filter(|&&outer| outer == name).count() == self.recursion {
            self.was_cut = true;
            return Ok(None);
        }
        let is_terminal = name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase());
        self.path.push(name);
        let pattern = self.expand(node, if is_terminal { "" } else { gap }, depth)?;
        self.path.pop();
        Ok(pattern.map(|pattern| if is_terminal { pattern + gap } else { pattern }))
    }

    fn expand(&mut self, node: &'a Node, gap: &str, depth: usize) -> Expanded {
        let too_large = || Err("it is too large to enforce".to_owned());
        if depth > 4 * MAX_DEPTH || self.lookups > MAX_LOOKUPS {
            return too_large();
        }
        Ok(match node {
            Node::Pattern(pattern) => Some(format!("{pattern}{gap}")),
            Node::Name(name) => self.rule(name, gap, depth + 1)?,
            Node::Repeat(inner, quantifier, is_optional) => {
                let inner = self.expand(inner, gap, depth + 1)?;
                inner.map(|inner| format!("(?:{inner}){quantifier}")).or(is_optional.then(String::new))
            }
            Node::Sequence(nodes) | Node::Choice(nodes) => {
                let is_choice = matches!(node, Node::Choice(_));
                let mut parts = Vec::new();
                let mut bytes = 0;
                for node in nodes {
                    match self.expand(node, gap, depth + 1)? {
                        None if is_choice => {}
                        None => return Ok(None),
                        Some(part) if bytes + part.len() > MAX_PATTERN_BYTES => return too_large(),
                        Some(part) => {
                            bytes += part.len() + 1;
                            parts.push(part);
                        }
                    }
                }
                match parts.len() {
                    0 if is_choice => None,
                    2.. if is_choice => Some(format!("(?:{})", parts.join("|"))),
                    _ => Some(parts.concat()),
                }
            }
        })
    }
}
