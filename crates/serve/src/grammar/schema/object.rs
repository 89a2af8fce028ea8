//! Works out the shapes of an object from its keywords.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::Strictness;
use super::graph::{ObjectShape, Property};
use super::graph_builder::GraphBuilder;
use super::keywords::{Count, Types};
use super::pattern::Pattern;
use super::resolve::Document;
use super::text::{TextMatcher, TextRule};

/// Says which schemas a property's value must match, from its name.
pub(super) struct PropertySchemas<'a> {
    document: &'a Document<'a>,
    parts: Vec<PartSchemas<'a>>,
    /// The keys of `patternProperties`, in all parts.
    patterns: Vec<(TextRule, TextMatcher<'a>)>,
}

struct PartSchemas<'a> {
    properties: Option<&'a Map<String, Value>>,
    /// Each pattern's schema, with the pattern's index in `PropertySchemas::patterns`.
    by_pattern: Vec<(usize, &'a Value)>,
    additional: Option<&'a Value>,
}

/// What `propertyNames` allows.
enum Names<'a> {
    Listed(Vec<&'a str>),
    Matching(TextRule),
}

impl<'a> PropertySchemas<'a> {
    pub(super) fn read(document: &'a Document<'a>, parts: &[&'a Value]) -> Result<Self, String> {
        let mut schemas = Self { document, parts: Vec::new(), patterns: Vec::new() };
        for &part in parts {
            let map = |keyword| document.keyword(part, keyword, "an object", Value::as_object);
            let additional = part.get("additionalProperties").filter(|schema| !schema.is_null());
            let mut own = PartSchemas { properties: map("properties")?, by_pattern: Vec::new(), additional };
            for (source, schema) in map("patternProperties")?.into_iter().flatten() {
                match TextRule::of_pattern(document, part, source)? {
                    Some(rule) => {
                        own.by_pattern.push((schemas.patterns.len(), schema));
                        let matcher = TextMatcher::new(&rule, document.work)?;
                        schemas.patterns.push((rule, matcher));
                    }
                    // If a pattern cannot be enforced, additional properties cannot be identified, so drop their
                    // schema.
                    None => own.additional = None,
                }
            }
            schemas.parts.push(own);
        }
        Ok(schemas)
    }

    /// The names in `properties`, in order. A name may come twice.
    pub(super) fn listed_names(&self) -> impl Iterator<Item = &'a str> {
        self.parts
            .iter()
            .filter_map(|part| part.properties)
            .flat_map(|properties| properties.keys())
            .map(String::as_str)
    }

    pub(super) fn for_name(&mut self, name: &str) -> Result<Vec<&'a Value>, String> {
        let matched = self.patterns.iter_mut().map(|(_, matcher)| matcher.matches(name));
        let matched = matched.collect::<Result<Vec<_>, _>>()?;
        self.for_matches(Some(name), &matched)
    }

    /// The schemas for a property whose name matches exactly the patterns marked in `matched`. `name` is `None` for an
    /// unlisted property.
    fn for_matches(&self, name: Option<&str>, matched: &[bool]) -> Result<Vec<&'a Value>, String> {
        self.document.work.spend(matched.len() + self.parts.len() * (1 + name.map_or(0, str::len) / 8))?;
        let mut schemas = Vec::new();
        for part in &self.parts {
            let before = schemas.len();
            schemas.extend(part.properties.zip(name).and_then(|(properties, name)| properties.get(name)));
            schemas.extend(part.by_pattern.iter().filter(|(index, _)| matched[*index]).map(|(_, schema)| *schema));
            if schemas.len() == before {
                schemas.extend(part.additional);
            }
        }
        Ok(schemas)
    }

    /// Divides the names that match `names` by which patterns they match, and gives the schemas for each group.
    fn for_unlisted(&self, names: TextRule) -> Result<Vec<(TextRule, Vec<&'a Value>)>, String> {
        let mut groups = vec![(names, Vec::new())];
        for (pattern, _) in &self.patterns {
            let mut divided = Vec::new();
            for (names, matched) in &groups {
                for matches in [true, false] {
                    let names = if matches { names.and(pattern) } else { names.and_not(pattern) };
                    if !names.is_empty(self.document.work)? {
                        divided.push((names, [matched.as_slice(), &[matches]].concat()));
                    }
                }
            }
            groups = divided;
        }
        groups.into_iter().map(|(names, matched)| Ok((names, self.for_matches(None, &matched)?))).collect()
    }
}

impl<'a> GraphBuilder<'a> {
    pub(super) fn objects(&mut self, parts: &[&'a Value]) -> Result<Vec<ObjectShape<'a>>, String> {
        let document = self.document;
        let mut schemas = PropertySchemas::read(document, parts)?;
        let required = required_names(document, parts)?;
        let allowed = allowed_names(document, parts)?;

        let allowed_list = if let Names::Listed(names) = &allowed { names.as_slice() } else { &[] };
        let mut seen = HashSet::new();
        let mut names = Vec::new();
        for name in schemas.listed_names().chain(required.iter().copied()).chain(allowed_list.iter().copied()) {
            document.work.spend_bytes(name.len())?;
            if seen.insert(name) {
                names.push(name);
            }
        }

        let required: HashSet<&str> = required.into_iter().collect();
        let allowed_list: HashSet<&str> = allowed_list.iter().copied().collect();
        let mut allowed_matcher = match &allowed {
            Names::Matching(rule) => Some(TextMatcher::new(rule, document.work)?),
            Names::Listed(_) => None,
        };
        let is_ordered = schemas.listed_names().next().is_some();
        let mut object =
            ObjectShape { properties: Vec::new(), others: Vec::new(), other_count: Count::default(), is_ordered };
        for &name in &names {
            let is_required = required.contains(name);
            let is_allowed = match &mut allowed_matcher {
                Some(matcher) => matcher.matches(name)?,
                None => allowed_list.contains(name),
            };
            if is_allowed {
                object.properties.push(Property { name, value: self.node(schemas.for_name(name)?)?, is_required });
            } else if is_required {
                return Ok(Vec::new());
            }
        }

        if let Names::Matching(rule) = allowed {
            for (mut group, schemas) in schemas.for_unlisted(rule)? {
                if schemas.iter().any(|schema| **schema == false) {
                    continue;
                }
                if !names.is_empty() {
                    let is_endless = group.is_free();
                    group = group.and_not(&TextRule::matching(Pattern::one_of(&names)));
                    if !is_endless && group.is_empty(document.work)? {
                        continue;
                    }
                }
                object.others.push((group, self.node(schemas)?));
            }
        }
        with_count(document, parts, object)
    }
}

fn required_names<'a>(document: &Document<'a>, parts: &[&'a Value]) -> Result<Vec<&'a str>, String> {
    let read = |given: &'a Value| given.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>();
    let mut names = Vec::new();
    for part in parts {
        document.work.spend(part["required"].as_array().map_or(0, Vec::len))?;
        // Draft 3 marks a property itself as required. That says nothing about the properties inside it.
        if !part["required"].is_boolean() {
            names.extend(document.keyword(part, "required", "a list of names", read)?.into_iter().flatten());
        }
    }
    Ok(names)
}

fn allowed_names<'a>(document: &Document<'a>, parts: &[&'a Value]) -> Result<Names<'a>, String> {
    let schemas: Vec<_> = parts.iter().filter_map(|part| part.get("propertyNames")).collect();
    let mut listed = Vec::new();
    let mut rules = Vec::new();
    for alternative in document.alternatives(&schemas)? {
        let parts = &alternative.parts;
        let is_string = document.types(parts)?.intersects(Types::STRING);
        document.check_enforceable(parts, Types::STRING)?;
        let Some(rule) = TextRule::read(document, parts)?.filter(|_| is_string) else { continue };
        let Some(values) = document.listed_values(parts)? else {
            rules.push(rule);
            continue;
        };
        let mut matcher = TextMatcher::new(&rule, document.work)?;
        for name in values.into_iter().filter_map(Value::as_str) {
            if matcher.matches(name)? {
                listed.push(name);
            }
        }
    }
    match rules.pop() {
        None => Ok(Names::Listed(listed)),
        Some(rule) if rules.is_empty() && listed.is_empty() => Ok(Names::Matching(rule)),
        Some(_) => {
            document.cannot_enforce(schemas[0], "`propertyNames` has several alternatives")?;
            Ok(Names::Matching(TextRule::default()))
        }
    }
}

/// Applies `minProperties` and `maxProperties`. The grammar counts only unlisted properties, so limits on the optional
/// ones are spelled out as alternatives.
fn with_count<'a>(
    document: &Document<'a>,
    parts: &[&'a Value],
    object: ObjectShape<'a>,
) -> Result<Vec<ObjectShape<'a>>, String> {
    let count = document.count(parts, "minProperties", "maxProperties")?;
    // Counting would impose an order on a tool's arguments.
    if count == Count::default() || (document.strictness == Strictness::Advisory && !object.properties.is_empty()) {
        return Ok(vec![object]);
    }
    let (required, optional): (Vec<Property<'_>>, Vec<_>) =
        object.properties.iter().partition(|property| property.is_required);
    if count.is_empty() || count.max.is_some_and(|max| max < required.len()) {
        return Ok(Vec::new());
    }

    let more = count.after(required.len());
    let only_unlisted =
        ObjectShape { properties: required, others: object.others.clone(), other_count: more, ..object };
    let has_room_for_all = more.max.is_none_or(|max| object.others.is_empty() && max >= optional.len());
    if optional.is_empty() || more.max == Some(0) {
        return Ok(vec![only_unlisted]);
    }
    if more.min == 0 && has_room_for_all {
        return Ok(vec![object]);
    }
    if more.min > 1 || !(has_room_for_all || more.max == Some(1)) {
        let counting = parts.iter().find(|part| part.get("minProperties").or(part.get("maxProperties")).is_some());
        let cause = "optional properties can be counted only as at least one or at most one";
        document.cannot_enforce(counting.unwrap_or(&parts[0]), cause)?;
        return Ok(vec![object]);
    }

    let mut shapes = vec![only_unlisted];
    for chosen in optional {
        document.work.spend(object.properties.len() + object.others.len())?;
        let mut shape = object.clone();
        for property in &mut shape.properties {
            property.is_required |= property.name == chosen.name;
        }
        if !has_room_for_all {
            shape.properties.retain(|property| property.is_required);
            shape.others.clear();
        }
        shapes.push(shape);
    }
    Ok(shapes)
}
