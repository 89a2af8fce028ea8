//! The EBNF of llama.cpp and XGrammar (`root ::= "a" [0-9]+`), rewritten as Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::literal;

/// Deep enough for any real grammar, and shallow enough for the stack of whatever compiles it.
const MAX_DEPTH: usize = 64;

#[derive(PartialEq)]
enum Token {
    Name(String),
    Defines,
    /// Anything else, already in Lark.
    Lark(String),
}

pub(super) fn to_lark(source: &str) -> Result<String, String> {
    let mut rules: Vec<(String, Vec<Token>)> = Vec::new();
    let mut tokens = tokenize(source)?.into_iter().peekable();
    while let Some(token) = tokens.next() {
        match (token, tokens.next_if_eq(&Token::Defines), rules.last_mut()) {
            (Token::Name(name), Some(_), _) => rules.push((name, Vec::new())),
            (token @ (Token::Name(_) | Token::Lark(_)), None, Some((_, body))) => body.push(token),
            _ => return Err("a rule must start with its name and `::=`".into()),
        }
    }
    let mut indices = HashMap::new();
    if let Some((_, (name, _))) =
        rules.iter().enumerate().find(|(index, rule)| indices.insert(&rule.0, *index).is_some())
    {
        return Err(format!("the rule `{name}` is defined twice"));
    }
    let find = |name: &String| indices.get(name).copied().ok_or_else(|| format!("there is no rule `{name}`"));

    // A rule that reaches no recursion becomes a terminal, which is matched far faster.
    let mut is_terminal = vec![false; rules.len()];
    for _ in 0..MAX_DEPTH {
        let is_settled =
            |token: &Token| !matches!(token, Token::Name(name) if !find(name).is_ok_and(|used| is_terminal[used]));
        is_terminal = rules.iter().map(|(_, body)| body.iter().all(is_settled)).collect();
    }
    let label = |index: usize| format!("{}{index}", if is_terminal[index] { "T" } else { "r" });

    let mut lark = format!("start: {}", label(find(&"root".into())?));
    for (index, (_, body)) in rules.iter().enumerate() {
        lark += &format!("\n{}:", label(index));
        let mut is_empty = true;
        for token in body {
            let text = match token {
                Token::Name(name) => label(find(name)?),
                Token::Lark(text) => text.clone(),
                Token::Defines => unreachable!("it starts a rule"),
            };
            // Lark has no empty alternative.
            lark += if is_empty && (text == "|" || text == ")") { " \"\" " } else { " " };
            lark += &text;
            is_empty = text == "|" || text == "(";
        }
        lark += if is_empty { " \"\"" } else { "" };
    }
    Ok(lark)
}

fn tokenize(source: &str) -> Result<Vec<Token>, String> {
    let is_name = |character: &char| character.is_ascii_alphanumeric() || "_-".contains(*character);
    let mut input = source.chars().peekable();
    let mut tokens = Vec::new();
    let mut depth = 0_usize;
    while let Some(first) = input.next() {
        tokens.push(match first {
            '#' => {
                input.find(|&character| character == '\n');
                continue;
            }
            _ if first.is_whitespace() => continue,
            ':' if input.by_ref().take(2).eq([':', '=']) => Token::Defines,
            '"' => Token::Lark(literal(
                &quoted(&mut input, '"')?.into_iter().map(|(character, _)| character).collect::<String>(),
            )),
            '[' => Token::Lark(class(&quoted(&mut input, ']')?)),
            '.' => Token::Lark("/(?s:.)/".into()),
            '{' => {
                let bounds: String =
                    input.by_ref().take_while(|&character| character != '}').filter(|c| *c != ' ').collect();
                if !bounds.chars().all(|character| character.is_ascii_digit() || character == ',') {
                    return Err(format!("`{{{bounds}}}` is not a repetition"));
                }
                Token::Lark(format!("{{{bounds}}}"))
            }
            '(' if depth == MAX_DEPTH => return Err(format!("groups are nested more than {MAX_DEPTH} deep")),
            '(' | ')' | '|' | '*' | '+' | '?' => {
                depth = (depth + usize::from(first == '(')).saturating_sub(usize::from(first == ')'));
                Token::Lark(first.into())
            }
            _ if is_name(&first) => {
                Token::Name([first].into_iter().chain(std::iter::from_fn(|| input.next_if(is_name))).collect())
            }
            _ => return Err(format!("`{first}` was not expected")),
        });
    }
    Ok(tokens)
}

/// The characters up to `end`, each with whether it was escaped.
fn quoted(input: &mut Peekable<Chars<'_>>, end: char) -> Result<Vec<(char, bool)>, String> {
    let mut characters = Vec::new();
    loop {
        characters.push(match input.next().ok_or_else(|| format!("a closing `{end}` is missing"))? {
            '\\' => (escaped(input).ok_or("an escape is not valid")?, true),
            character if character == end => return Ok(characters),
            character => (character, false),
        });
    }
}

fn escaped(input: &mut Peekable<Chars<'_>>) -> Option<char> {
    let digits = match input.next()? {
        'x' => 2,
        'u' => 4,
        'U' => 8,
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        other => return Some(other).filter(|other| !other.is_alphanumeric()),
    };
    char::from_u32(u32::from_str_radix(&input.take(digits).collect::<String>(), 16).ok()?)
}

/// Converts a character class. Characters are written as code points, since a regex class has more metacharacters than
/// an EBNF class.
fn class(characters: &[(char, bool)]) -> String {
    let first = usize::from(characters.first() == Some(&('^', false)));
    let spelled = characters.iter().enumerate().map(|(index, &(character, is_escaped))| match character {
        '^' if index < first => "^".into(),
        '-' if !is_escaped && index > first && index + 1 < characters.len() => "-".into(),
        _ => format!("\\x{{{:x}}}", u32::from(character)),
    });
    format!("/[{}]/", spelled.collect::<String>())
}
