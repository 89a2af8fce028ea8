//! Writes the rules for an object's members, either in the schema's order or in any.

use super::graph::{NodeId, ObjectShape, ROOT, Shape};
use super::keywords::Count;
use super::text::TextRule;
use super::writer::{Writer, repeated};
use super::{Strictness, Style};

/// Each optional property is an alternative at the start of the object, and the cost of a mask is quadratic in their
/// number.
const MAX_OPTIONAL_PROPERTIES: usize = 1024;
/// A rule's parameter has this many bits, each of which can record that one property has been written.
const PARAMETER_BITS: usize = 64;

/// How an object is written. Methods give Lark expressions.
pub(super) trait MemberSyntax {
    /// What comes before, between and after the members.
    fn punctuation(&self, writer: &Writer<'_>) -> [String; 3];

    fn listed(&self, writer: &mut Writer<'_>, name: &str, value: NodeId) -> Result<String, String>;

    fn unlisted(&self, writer: &mut Writer<'_>, names: &TextRule, value: NodeId) -> Result<String, String>;
}

struct Members {
    /// The expression for each listed member, and whether the member is required.
    listed: Vec<(String, bool)>,
    /// Any one unlisted member, if there may be any.
    unlisted: Option<String>,
    unlisted_count: Count,
    separator: String,
    close: String,
}

/// All of a call's arguments, for a syntax that does not write them as it writes the objects inside them.
pub(super) fn arguments(writer: &mut Writer<'_>, syntax: &impl MemberSyntax) -> Result<String, String> {
    let graph = writer.graph;
    let mut options = Vec::new();
    for &shape in &graph.nodes[ROOT] {
        let Shape::Object(object) = &graph.shapes[shape] else {
            return Err("this model writes arguments one by one, so a schema cannot list whole sets of them".into());
        };
        options.push(members(writer, object, syntax)?);
    }
    writer.choice(&options)
}

/// The body of a rule for the whole object.
pub(super) fn members(
    writer: &mut Writer<'_>,
    object: &ObjectShape<'_>,
    syntax: &impl MemberSyntax,
) -> Result<String, String> {
    let mut listed = Vec::new();
    for property in &object.properties {
        if writer.is_possible(property.value) {
            listed.push((syntax.listed(writer, property.name, property.value)?, property.is_required));
        }
    }
    let mut unlisted = Vec::new();
    for (names, value) in &object.others {
        if writer.is_possible(*value) && object.other_count.max != Some(0) {
            unlisted.push(syntax.unlisted(writer, names, *value)?);
        }
    }
    let unlisted = if unlisted.is_empty() { None } else { Some(writer.choice(&unlisted)?) };

    let required = listed.iter().filter(|(_, is_required)| *is_required).count();
    let optional = listed.len() - required;
    let is_advisory = writer.strictness == Strictness::Advisory;
    // With a fixed order, the model cannot add an optional property once it has passed it. A strict tool with no
    // optional properties keeps the order, as OpenAI promises. Bare-key templates sort the keys, so their models never
    // see the schema's order.
    let is_sorted = writer.bare_keys().is_some();
    let keeps_order = matches!(writer.style, Style::Answer) && object.is_ordered;
    let has_any_order = !keeps_order
        && !listed.is_empty()
        && (is_advisory || ((optional > 0 || is_sorted) && required <= PARAMETER_BITS))
        && (unlisted.is_none() || object.other_count == Count::default());
    let choices = if has_any_order { listed.len() } else { optional };
    if choices > MAX_OPTIONAL_PROPERTIES {
        return Err(format!("an object has {choices} optional properties, and the limit is {MAX_OPTIONAL_PROPERTIES}"));
    }

    let [open, separator, close] = syntax.punctuation(writer);
    let members = Members { listed, unlisted, unlisted_count: object.other_count, separator, close };
    let rest = if has_any_order { members.in_any_order(writer)? } else { members.in_order(writer)? };
    Ok(format!("{open} {rest}"))
}

impl Members {
    /// The rules for members in schema order. They are built from the last member backwards, so their number is linear.
    fn in_order(&self, writer: &mut Writer<'_>) -> Result<String, String> {
        // `rest` matches one or more members from the current index on, and then the closing punctuation. It is `None`
        // if no member can follow.
        let mut rest = self.unlisted.as_ref().map(|member| {
            let more = repeated(&format!("{} {member}", self.separator), self.unlisted_count.after(1));
            format!("{member} {more} {}", self.close)
        });
        let mut may_close = self.unlisted_count.min == 0;
        for run in self.listed.chunk_by(|first, second| first.1 && second.1).rev() {
            let after = self.rest_or_close(writer, &self.separator, rest.as_deref(), may_close)?;
            let members: Vec<&str> = run.iter().map(|(member, _)| member.as_str()).collect();
            let written = format!("{} {after}", members.join(&format!(" {} ", self.separator)));
            let is_required = run[0].1;
            let body = match rest {
                Some(skipped) if !is_required => format!("{written} | {skipped}"),
                _ => written,
            };
            rest = Some(writer.rule("", &body)?);
            may_close &= !is_required;
        }
        self.rest_or_close(writer, "", rest.as_deref(), may_close)
    }

    fn rest_or_close(
        &self,
        writer: &mut Writer<'_>,
        separator: &str,
        rest: Option<&str>,
        may_close: bool,
    ) -> Result<String, String> {
        let rest = rest.map(|rest| format!("{separator} {rest}"));
        let options: Vec<String> = rest.into_iter().chain(may_close.then(|| self.close.clone())).collect();
        writer.choice(&options)
    }

    /// The rules' parameter records which members have been written, so that the required ones must come and none comes
    /// twice. Members for which no bit is left may come any number of times.
    fn in_any_order(mut self, writer: &mut Writer<'_>) -> Result<String, String> {
        self.listed.sort_by_key(|(_, is_required)| !is_required);
        let (recorded, unrecorded) = self.listed.split_at(self.listed.len().min(PARAMETER_BITS));
        let required = recorded.iter().filter(|(_, is_required)| *is_required).count();

        let member = writer.new_name();
        let after = writer.new_name();
        let mut options = Vec::new();
        for (bit, (written, _)) in recorded.iter().enumerate() {
            options.push(format!("{written} {after}::set_bit({bit}) %if bit_clear({bit})"));
        }
        options.extend(unrecorded.iter().map(|(written, _)| format!("{written} {after}::_")));
        options.extend(self.unlisted.iter().map(|written| format!("{written} {after}::_")));
        writer.define(&format!("{member}::_"), &options.join("\n | "))?;

        let if_complete = if required == 0 { String::new() } else { format!("%if is_ones([0:{required}])") };
        let if_any_is_left = if options.len() == recorded.len() {
            format!("%if not(is_ones([0:{}]))", recorded.len())
        } else {
            String::new()
        };
        let body = format!("{} {if_complete}\n | {} {member}::_ {if_any_is_left}", self.close, self.separator);
        writer.define(&format!("{after}::_"), &body)?;
        self.rest_or_close(writer, "", Some(&format!("{member}::0x0")), required == 0)
    }
}
