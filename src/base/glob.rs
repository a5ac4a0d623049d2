//! Wildcard patterns for the names in the configuration file.

use std::fmt;

use regex::Regex;

use super::text::{SanitizedText, join_items};

/// A pattern that matches a complete name. `*` matches any sequence of characters, and all else is literal.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Glob {
    pattern: String,
    regex: Regex,
}

impl Glob {
    pub fn is_match(&self, name: &str) -> bool {
        self.regex.is_match(name)
    }
}

impl TryFrom<String> for Glob {
    type Error = regex::Error;

    fn try_from(pattern: String) -> Result<Self, Self::Error> {
        let expression = join_items(pattern.split('*').map(regex::escape), ".*");
        // The `s` flag lets `.` match a newline, which a name may contain.
        let regex = Regex::new(&format!("^(?s){expression}$"))?;
        Ok(Self { pattern, regex })
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SanitizedText(self.pattern.as_bytes()).fmt(f)
    }
}
