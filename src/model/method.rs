//! Identifies a method or performative of either protocol version, so that no logic compares names.

use crate::wire::FrameKind;
use crate::wire::v10::CompositeSpec;
use crate::wire::v091::{METHODS, MethodId};

/// The AMQP 1.0 performatives and SASL frames. Each discriminant is the low byte of the descriptor code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum PerformativeId {
    Open = 0x10,
    Begin,
    Attach,
    Flow,
    Transfer,
    Disposition,
    Detach,
    End,
    Close,
    SaslMechanisms = 0x40,
    SaslInit,
    SaslChallenge,
    SaslResponse,
    SaslOutcome,
}

/// An AMQP 0-9-1 method or an AMQP 1.0 performative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmqpMethod {
    V091(MethodId),
    V10(PerformativeId),
}

impl AmqpMethod {
    /// Returns the method of a frame. A malformed frame has one if its method id or descriptor was readable.
    pub fn from_frame_kind(kind: FrameKind) -> Option<Self> {
        match kind {
            FrameKind::Method(id) => Some(id.into()),
            FrameKind::Performative(&CompositeSpec { code, .. }) => PerformativeId::from_repr(code).map(Self::V10),
            FrameKind::Malformed(_, Some(name)) => match METHODS.iter().find(|spec| spec.name == name) {
                Some(spec) => Some(spec.id.into()),
                None => name.parse().ok().map(Self::V10),
            },
            _ => None,
        }
    }

    /// Returns the name as the specification spells it.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::V091(id) => id.get_name(),
            Self::V10(id) => id.into(),
        }
    }
}

impl From<MethodId> for AmqpMethod {
    fn from(id: MethodId) -> Self {
        Self::V091(id)
    }
}

impl From<PerformativeId> for AmqpMethod {
    fn from(id: PerformativeId) -> Self {
        Self::V10(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::v10::Performative;

    #[test]
    fn performative_ids_agree_with_the_composite_table() {
        for &spec in Performative::ALL {
            let method = AmqpMethod::from_frame_kind(FrameKind::Performative(spec));
            assert_eq!(method.map(AmqpMethod::get_name), Some(spec.name), "descriptor code {:#04x}", spec.code);
        }
    }
}
