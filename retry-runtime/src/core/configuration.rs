//! Deserializes a `Policy` from a configuration file or from environment variables.

use std::fmt;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Unexpected, Visitor};

use super::backoff::{Backoff, Jitter};
use super::policy::Policy;

const FIELDS: &[&str] = &["max", "base", "cap", "factor", "jitter", "deadline", "timeout"];

/// Reads the optional fields `max`, `base`, `cap`, `factor`, `jitter`, `deadline` and `timeout`. A duration is a string
/// such as `"250ms"` or `"1m 30s"`, and `factor` is a number from 1 to 100. An unknown field or an invalid value is an
/// error that names the field.
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("Policy", FIELDS, PolicyVisitor)
    }
}

/// Reads `"none"`, `"proportional"` or `"full"`.
impl<'de> Deserialize<'de> for Jitter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "none" => Ok(Self::None),
            "proportional" => Ok(Self::Proportional),
            "full" => Ok(Self::Full),
            other => Err(Error::unknown_variant(other, &["none", "proportional", "full"])),
        }
    }
}

/// A derived impl would not name the field of an invalid value.
struct PolicyVisitor;

impl<'de> Visitor<'de> for PolicyVisitor {
    type Value = Policy;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a retry policy")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Policy, M::Error> {
        let mut policy = Policy::new();
        while let Some(field) = map.next_key::<String>()? {
            let updated = match field.as_str() {
                "max" => read_field(&mut map, |max| Ok(policy.max(max))),
                "base" => read_field(&mut map, |text| Ok(policy.base(parse_duration(text)?))),
                "cap" => read_field(&mut map, |text| Ok(policy.cap(parse_duration(text)?))),
                "factor" => read_field(&mut map, |factor| Ok(policy.factor(check_factor(factor)?))),
                "jitter" => read_field(&mut map, |jitter| Ok(policy.jitter(jitter))),
                "deadline" => read_field(&mut map, |text| Ok(policy.deadline(parse_duration(text)?))),
                "timeout" => read_field(&mut map, |text| Ok(policy.timeout(parse_duration(text)?))),
                _ => return Err(Error::unknown_field(&field, FIELDS)),
            };
            policy =
                updated.map_err(|error| Error::custom(format_args!("invalid `{field}`: {error}")))?.unwrap_or(policy);
        }
        Ok(policy)
    }
}

/// Passes the next value to `apply`, or returns `None` if it is null.
fn read_field<'de, M: MapAccess<'de>, T: Deserialize<'de>>(
    map: &mut M,
    apply: impl FnOnce(T) -> Result<Policy, M::Error>,
) -> Result<Option<Policy>, M::Error> {
    map.next_value::<Option<T>>()?.map(apply).transpose()
}

fn parse_duration<E: Error>(text: String) -> Result<Duration, E> {
    // Zero often means "no limit" in a configuration, but a `Policy` would treat it as 1 ms.
    let duration = humantime::parse_duration(&text).ok().filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| E::invalid_value(Unexpected::Str(&text), &"a positive duration such as \"250ms\""))
}

fn check_factor<E: Error>(factor: f64) -> Result<f64, E> {
    match (1.0..=Backoff::MAX_FACTOR).contains(&factor) {
        true => Ok(factor),
        false => Err(E::invalid_value(Unexpected::Float(factor), &"a number from 1 to 100")),
    }
}
