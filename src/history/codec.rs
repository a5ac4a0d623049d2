//! The encoding of stored records, which is postcard. Only the process that wrote a record reads it, so the format has
//! no version.

use serde::{Deserialize, Serialize, Serializer};

/// Appends the encoding of `value` to `page`. Consecutive values decode as a tuple or as the fields of a struct.
#[inline]
pub fn append_value(page: &mut Vec<u8>, value: &impl Serialize) {
    postcard::serialize_with_flavor(value, page).expect("every sequence in a record must have a known length");
}

/// Decodes `record`, borrowing from it. Returns `None` if it is truncated or otherwise invalid.
pub fn decode_record<'a, T: Deserialize<'a>>(record: &'a [u8]) -> Option<T> {
    postcard::from_bytes_exact(record).ok()
}

/// Serializes `bytes` with one copy. Serde's default for `&[u8]` visits each byte separately.
#[inline]
pub fn serialize_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// Encodes a [`PacketRef`](crate::base::PacketRef) as integers, for `#[serde(with)]`.
pub mod packet_ref {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::base::{PacketId, PacketRef, Timestamp};

    #[derive(Serialize, Deserialize)]
    struct PacketRefRecord {
        /// A timestamp takes nine bytes as a variable-length integer, and is slow to encode as one.
        #[serde(with = "postcard::fixint::le")]
        nanos: u64,
        file_index: u16,
        packet_number: u64,
    }

    #[inline]
    pub fn serialize<S: Serializer>(packet_ref: &PacketRef, serializer: S) -> Result<S::Ok, S::Error> {
        let record = PacketRefRecord {
            nanos: packet_ref.time.as_nanos(),
            file_index: packet_ref.packet_id.get_file_index() as u16,
            packet_number: packet_ref.packet_id.get_number(),
        };
        record.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PacketRef, D::Error> {
        let PacketRefRecord { nanos, file_index, packet_number } = PacketRefRecord::deserialize(deserializer)?;
        Ok(PacketRef { time: Timestamp::from_nanos(nanos), packet_id: PacketId::new(file_index, packet_number) })
    }
}
