//! Derives the JSON Schema of an output from its type.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};

/// Returns the draft 2020-12 schema of the JSON that `T` serializes to.
pub fn generate_schema<T: JsonSchema>() -> Schema {
    SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<T>()
}
