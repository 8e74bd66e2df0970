//! A [`Keyword`] as its name, for `#[serde(with)]`.

use anyccl_hal::Keyword;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

/// Writes the name.
pub fn serialize<S: Serializer>(word: &impl Keyword, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(word.name())
}

/// Reads a name, and says which there are if it is none of them.
pub fn deserialize<'de, K: Keyword, D: Deserializer<'de>>(from: D) -> Result<K, D::Error> {
    K::parse(&String::deserialize(from)?).map_err(D::Error::custom)
}
