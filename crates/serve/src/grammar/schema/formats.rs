//! The values of `format` that are enforced. Any other is an annotation.
//!
//! Each regex keeps to the forms of its RFC that common validators accept too, so there are no leap seconds, quoted
//! mailboxes or zone ids.

use super::Strictness;

/// 29 February is only in years that divide by 4, and of the centuries only in those that divide by 400.
const DATE: &str = concat!(
    r"(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?";
const ZONE: &str = r"(?:[zZ]|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
/// ISO 8601's durations, as Pydantic and Zod take them: with a sign, any of the units, and fractions of a second.
const LOOSE_DURATION: &str = concat!(
    r"(?=.*[YMWDHS]$)[+-]?P(?:\d+Y)?(?:\d+M)?(?:\d+W)?(?:\d+D)?",
    r"(?:T(?:\d+H)?(?:\d+M)?(?:\d+(?:[.,]\d+)?S)?)?",
);
/// A lenient URI pattern. Browsers, Pydantic and Zod accept brackets and letters of any script in a URL.
const LOOSE_URI: &str = r"[a-zA-Z][a-zA-Z0-9+.-]*:[^\x00-\x20\x7F]*";
const DURATION_DAYS: &str = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)";
const DURATION_TIME: &str = r"(?:T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S))";
const HOST_LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const MAILBOX_WORD: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const HEX: &str = "[0-9a-fA-F]";
/// What any part of a URI may hold.
const URI_CHARACTER: &str = r"[\w.~!$&'()*+,;=-]|%[0-9a-fA-F]{2}";

/// The anchored regex for a format, if it is a known one.
pub(super) fn regex(format: &str, strictness: Strictness) -> Option<String> {
    let is_strict = strictness == Strictness::Strict;
    // A grammar that made a model add a zone to a local time would change a tool's argument.
    let time = format!("{TIME}{ZONE}{}", if strictness == Strictness::Advisory { "?" } else { "" });
    let hostname = || format!(r"{HOST_LABEL}(?:\.{HOST_LABEL})*");
    let regex = match format {
        "date" => DATE.into(),
        "time" => time,
        "date-time" => format!("{DATE}[tT]{time}"),
        "duration" if !is_strict => return Some(format!("^{LOOSE_DURATION}$")),
        "duration" => format!(r"P(?:{DURATION_DAYS}{DURATION_TIME}?|{DURATION_TIME}|\d+W)"),
        "hostname" => hostname(),
        "email" => format!(r"{MAILBOX_WORD}(?:\.{MAILBOX_WORD})*@{}", hostname()),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" if !is_strict => LOOSE_URI.into(),
        "uri" => uri(),
        _ => return None,
    };
    Some(format!("^(?:{regex})$"))
}

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

/// Eight groups, or at most seven with `::` among them.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut forms = vec![format!("{group}(?::{group}){{7}}"), format!("::[fF]{{4}}:{}", ipv4())];
    for before in 0..=7 {
        let head = if before == 0 { String::new() } else { format!("{group}(?::{group}){{{}}}", before - 1) };
        let tail = if before == 7 { String::new() } else { format!("(?:{group}(?::{group}){{0,{}}})?", 6 - before) };
        forms.push(format!("{head}::{tail}"));
    }
    forms.join("|")
}

fn uri() -> String {
    let segment_character = format!("(?:{URI_CHARACTER}|[:@])");
    let user = format!("(?:(?:{URI_CHARACTER}|:)*@)?");
    let host = format!(r"(?:\[(?:{})\]|(?:{URI_CHARACTER})*)", ipv6());
    let segments = format!("(?:/{segment_character}*)*");
    let place = format!(r"//{user}{host}(?::\d*)?{segments}|/?(?:{segment_character}+{segments})?");
    let parameters = format!("(?:{segment_character}|[/?])*");
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{place})(?:\?{parameters})?(?:#{parameters})?")
}
