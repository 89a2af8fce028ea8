//! `tenants`: the teams that share a server, with their keys and their limits.

use std::collections::HashMap;
use std::num::NonZeroU64;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Environment, Secret};

/// The tenant that `--api-key` authenticates. On a server with no keys, every client is this tenant.
pub(crate) const DEFAULT_TENANT: &str = hilt_executor::Tenant::DEFAULT_NAME;
const MAX_NAME_BYTES: usize = 64;
const WEIGHTS: std::ops::RangeInclusive<f32> = 0.001..=1_000_000.0;

/// The SHA-256 of an API key. Keys are stored and compared only in this form, so the timing of a check reveals nothing
/// about them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct KeyDigest([u8; 32]);

impl KeyDigest {
    pub(crate) fn of(key: &str) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl std::fmt::Debug for KeyDigest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<digest>")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TenantSettings {
    pub(crate) name: String,
    pub(crate) keys: Vec<KeyDigest>,
    pub(crate) requests_per_minute: Option<NonZeroU64>,
    pub(crate) tokens_per_minute: Option<NonZeroU64>,
    pub(crate) max_priority: Option<f32>,
    pub(crate) weight: f32,
    /// The models and adapters that the tenant may use. `None` allows all.
    pub(crate) models: Option<Vec<String>>,
}

impl TenantSettings {
    /// The default tenant, with no key and no limits.
    pub(crate) fn unlimited() -> Self {
        Self {
            name: DEFAULT_TENANT.into(),
            keys: Vec::new(),
            requests_per_minute: None,
            tokens_per_minute: None,
            max_priority: None,
            weight: 1.0,
            models: None,
        }
    }
}

/// One entry of `tenants`. A mistyped limit must not go unnoticed, so unknown keys are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantConfig {
    name: String,
    api_key_env: Option<OneOrMore>,
    api_key_sha256: Option<OneOrMore>,
    requests_per_minute: Option<u64>,
    tokens_per_minute: Option<u64>,
    max_priority: Option<f32>,
    weight: Option<f32>,
    /// A key with nothing after it is refused, since it would allow every model.
    #[serde(default, deserialize_with = "not_null")]
    models: Option<OneOrMore>,
}

fn not_null<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<OneOrMore>, D::Error> {
    OneOrMore::deserialize(deserializer).map(Some)
}

/// A word, or a list of words.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct OneOrMore(Vec<String>);

impl TryFrom<Value> for OneOrMore {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let word = |value: Value| match value {
            Value::String(text) => Ok(text.trim().to_owned()),
            _ => Err("expected text or a list of texts; put quotes around any that reads as a number"),
        };
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        values.into_iter().map(word).collect::<Result<_, _>>().map(Self)
    }
}

/// What the tenants' keys depend on, besides the file.
pub(super) struct KeySources<'a> {
    pub(super) api_key: Option<&'a Secret>,
    pub(super) admin_key: Option<&'a Secret>,
    pub(super) environment: &'a Environment,
}

/// The listed tenants, together with the default one if `--api-key` is given.
pub(super) fn resolve(entries: Vec<TenantConfig>, sources: &KeySources<'_>) -> anyhow::Result<Vec<TenantSettings>> {
    let mut tenants: Vec<TenantSettings> = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        check_name(&entry.name).with_context(|| format!("tenant {} of the list", index + 1))?;
        let name = entry.name.clone();
        ensure!(tenants.iter().all(|other| other.name != name), "two tenants are named `{name}`");
        tenants.push(entry.settings(sources.environment).with_context(|| format!("the tenant `{name}`"))?);
    }
    if let Some(Secret(key)) = sources.api_key {
        let default = match tenants.iter().position(|tenant| tenant.name == DEFAULT_TENANT) {
            Some(index) => &mut tenants[index],
            None => tenants.push_mut(TenantSettings::unlimited()),
        };
        default.keys.push(KeyDigest::of(key));
    }
    check_keys(&tenants, sources.admin_key)?;
    Ok(tenants)
}

/// Restricts a tenant's name to safe characters, since it appears in metric labels, log fields and store keys.
fn check_name(name: &str) -> anyhow::Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    ensure!(
        is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
        "its name must have from 1 to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`"
    );
    Ok(())
}

fn check_keys(tenants: &[TenantSettings], admin_key: Option<&Secret>) -> anyhow::Result<()> {
    let admin_key = admin_key.map(|Secret(key)| KeyDigest::of(key));
    let mut owners = HashMap::new();
    for TenantSettings { name, keys, .. } in tenants {
        ensure!(!keys.is_empty(), "the tenant `{name}` has no key; give it an api_key_env or an api_key_sha256");
        for &key in keys {
            ensure!(Some(key) != admin_key, "the tenant `{name}` has the admin key");
            if let Some(other) = owners.insert(key, name).filter(|&other| other != name) {
                bail!("the tenants `{other}` and `{name}` have the same key");
            }
        }
    }
    Ok(())
}

impl TenantConfig {
    fn settings(self, environment: &Environment) -> anyhow::Result<TenantSettings> {
        let mut keys = Vec::new();
        for variable in self.api_key_env.iter().flat_map(|list| &list.0) {
            keys.push(key_in_variable(variable, environment)?);
        }
        for digits in self.api_key_sha256.iter().flat_map(|list| &list.0) {
            keys.push(parse_digest(digits)?);
        }
        let weight = self.weight.unwrap_or(1.0);
        ensure!(WEIGHTS.contains(&weight), "weight must be from {} to {}", WEIGHTS.start(), WEIGHTS.end());
        ensure!(self.max_priority.is_none_or(|most| (0.0..=1.0).contains(&most)), "max_priority must be from 0 to 1");
        let limit = |key: &str, given: Option<u64>| {
            let advice = || format!("{key} must be above 0; leave it out for no limit");
            given.map(|count| NonZeroU64::new(count).with_context(advice)).transpose()
        };
        Ok(TenantSettings {
            name: self.name,
            keys,
            requests_per_minute: limit("requests_per_minute", self.requests_per_minute)?,
            tokens_per_minute: limit("tokens_per_minute", self.tokens_per_minute)?,
            max_priority: self.max_priority,
            weight,
            models: self.models.map(|list| list.0),
        })
    }
}

fn key_in_variable(variable: &str, environment: &Environment) -> anyhow::Result<KeyDigest> {
    let Some(key) = environment.secret(variable) else {
        // A value that does not look like a variable name may be the key itself, so leave it out of the error.
        let is_name = variable.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_');
        ensure!(!is_name, "the environment variable {variable} is not set");
        bail!("api_key_env must be the name of an environment variable that is set, with no `$`, and not the key");
    };
    ensure!(key.is_sendable(), "the key in {variable} must be visible ASCII with no spaces, and not be empty");
    Ok(KeyDigest::of(&key.0))
}

fn parse_digest(digits: &str) -> anyhow::Result<KeyDigest> {
    const HOW: &str = r#"`printf %s "$KEY" | sha256sum` gives them"#;
    let mut digest = KeyDigest([0; 32]);
    let is_digest = hex::decode_to_slice(digits, &mut digest.0).is_ok();
    ensure!(is_digest, "api_key_sha256 must be 64 hexadecimal digits; {HOW}");
    // Hashing an unset shell variable produces one of these digests.
    ensure!(!["", "\n"].map(KeyDigest::of).contains(&digest), "api_key_sha256 is that of an empty key");
    Ok(digest)
}
