//! The types of the sections of a message (AMQP 1.0 §3.2).

use super::encoding::Encoded;
use crate::wire::error::DecodeError;

/// A section type. The discriminant is its descriptor code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Header = 0x70,
    DeliveryAnnotations,
    MessageAnnotations,
    Properties,
    ApplicationProperties,
    Data,
    Sequence,
    Value,
    Footer,
}

impl Section {
    /// Each section type with its name in the specification, in the order of the descriptor codes.
    pub const NAMES: [(Self, &str); 9] = [
        (Self::Header, "header"),
        (Self::DeliveryAnnotations, "delivery-annotations"),
        (Self::MessageAnnotations, "message-annotations"),
        (Self::Properties, "properties"),
        (Self::ApplicationProperties, "application-properties"),
        (Self::Data, "data"),
        (Self::Sequence, "amqp-sequence"),
        (Self::Value, "amqp-value"),
        (Self::Footer, "footer"),
    ];

    #[inline(always)]
    pub fn from_descriptor(descriptor: Encoded<'_>) -> Result<Self, DecodeError> {
        let code = descriptor.to_descriptor_code(Self::find_code);
        let index = code.and_then(|code| code.checked_sub(Self::Header as u8));
        let entry = index.and_then(|index| Self::NAMES.get(usize::from(index)));
        entry.map(|&(section, _)| section).ok_or(DecodeError::UnknownDescriptor)
    }

    /// Returns the index of this section type in [`Self::NAMES`].
    #[inline]
    pub fn get_index(self) -> usize {
        self as usize - Self::Header as usize
    }

    #[cold]
    fn find_code(name: &[u8]) -> Option<u8> {
        Self::NAMES.iter().find(|(_, known_name)| known_name.as_bytes() == name).map(|&(section, _)| section as u8)
    }
}
