//! Reads names and timestamps from the strings that they serialize to.

use std::borrow::Cow;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::base::{Name, Timestamp};

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Cow::<str>::deserialize(deserializer).map(|text| Self::from(&*text))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let timestamp = String::deserialize(deserializer)?.parse::<jiff::Timestamp>().ok();
        let nanos = timestamp.and_then(|timestamp| timestamp.as_nanosecond().try_into().ok());
        nanos.map(Self::from_nanos).ok_or_else(|| D::Error::custom("expected a time such as 2027-01-02T17:04:11Z"))
    }
}
