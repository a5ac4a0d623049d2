//! The types that every layer shares: timestamps, connection sides, resource limits, redaction and text handling.

pub mod cpu_cache;
pub mod encoding;
mod generational_cache;
pub mod glob;
pub mod limits;
pub mod redact;
mod side;
pub mod text;
mod time;
pub mod wall_clock;

use std::ops::Range;

pub use generational_cache::GenerationalCache;
pub use limits::Limit;
pub use side::{PerSide, Side};
pub use text::Name;
pub use time::{Nanos, PacketId, PacketRef, Timestamp};

/// Implements `JsonSchema` for a type that serializes as a plain string.
macro_rules! schema_of_string {
    ($type:ty) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                String::schema_name()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}
pub(crate) use schema_of_string;

schema_of_string!(Name);
schema_of_string!(Timestamp);

/// Replaces the contents of `destination` with the elements of `source`, and leaves `source` empty.
///
/// Unlike a swap, this leaves each vector its own allocation. Capacity above 8 MiB is released, so that a burst does
/// not raise memory use permanently.
pub fn move_elements<T>(source: &mut Vec<T>, destination: &mut Vec<T>) {
    const MAX_RETAINED_BYTES: usize = 8 << 20;
    let max_capacity = MAX_RETAINED_BYTES / size_of::<T>();
    destination.clear();
    destination.shrink_to(max_capacity);
    destination.append(source);
    source.shrink_to(max_capacity);
}

/// Returns the range of `buffer` that `subslice` borrows, or `None` if it points elsewhere. It compares addresses, not
/// contents.
#[inline]
pub fn find_subslice_range(buffer: &[u8], subslice: &[u8]) -> Option<Range<usize>> {
    let start = subslice.as_ptr().addr().checked_sub(buffer.as_ptr().addr())?;
    let end = start + subslice.len();
    (end <= buffer.len()).then_some(start..end)
}
