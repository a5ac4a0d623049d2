//! Encodes pcap and pcapng files byte by byte, independently of the crates with which amqpscope reads them.

use crate::support::packet::Packet;

pub const LINKTYPE_ETHERNET: u16 = 1;

/// The pcapng block types.
pub mod block_type {
    pub const SECTION_HEADER: u32 = 0x0a0d_0d0a;
    pub const INTERFACE_DESCRIPTION: u32 = 1;
    pub const SIMPLE_PACKET: u32 = 3;
    pub const ENHANCED_PACKET: u32 = 6;
    pub const DECRYPTION_SECRETS: u32 = 10;
    pub const CUSTOM: u32 = 0xbad;
}

#[derive(Clone, Copy)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    fn encode_u16s(self, values: &[u16]) -> Vec<u8> {
        let encode = match self {
            Self::Little => u16::to_le_bytes,
            Self::Big => u16::to_be_bytes,
        };
        values.iter().copied().flat_map(encode).collect()
    }

    fn encode_u32s(self, values: &[u32]) -> Vec<u8> {
        let encode = match self {
            Self::Little => u32::to_le_bytes,
            Self::Big => u32::to_be_bytes,
        };
        values.iter().copied().flat_map(encode).collect()
    }

    /// Encodes a pcapng block whose body is the 32-bit `fields`, followed by `data` padded to 32 bits.
    pub fn encode_block(self, block_type: u32, fields: &[u32], data: &[u8]) -> Vec<u8> {
        let mut body = [&self.encode_u32s(fields), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        // The total length includes the block type and both length fields.
        let total_length = 12 + body.len() as u32;
        [self.encode_u32s(&[block_type, total_length]), body, self.encode_u32s(&[total_length])].concat()
    }

    pub fn encode_section_header(self) -> Vec<u8> {
        let byte_order_magic = 0x1a2b_3c4d;
        let version = self.encode_u16s(&[1, 0]);
        let unknown_section_length = vec![0xff; 8];
        self.encode_block(block_type::SECTION_HEADER, &[byte_order_magic], &[version, unknown_section_length].concat())
    }

    /// Encodes an interface description with the `if_tsresol` option. One tick is 10^-`resolution` s, or 2^-n s if
    /// `resolution` is `0x80 | n`.
    pub fn encode_interface(self, link_type: u16, resolution: u8) -> Vec<u8> {
        const IF_TSRESOL: u16 = 9;
        let unlimited_snap_length = vec![0; 4];
        let option = [self.encode_u16s(&[IF_TSRESOL, 1]), vec![resolution, 0, 0, 0]].concat();
        let end_of_options = vec![0; 4];
        let body = [self.encode_u16s(&[link_type, 0]), unlimited_snap_length, option, end_of_options].concat();
        self.encode_block(block_type::INTERFACE_DESCRIPTION, &[], &body)
    }

    /// Encodes a packet whose timestamp is `ticks` in the resolution of the interface `interface_id`.
    pub fn encode_enhanced_packet(self, interface_id: u32, ticks: u128, data: &[u8]) -> Vec<u8> {
        let length = data.len() as u32;
        let fields = [interface_id, (ticks >> 32) as u32, ticks as u32, length, length];
        self.encode_block(block_type::ENHANCED_PACKET, &fields, data)
    }
}

/// The parameters of a pcap file.
#[derive(Clone, Copy)]
pub struct PcapFormat {
    pub link_type: u16,
    pub byte_order: ByteOrder,
    /// Whether the fraction of a timestamp is in nanoseconds instead of microseconds.
    pub is_nanosecond: bool,
    pub snap_length: usize,
}

impl PcapFormat {
    /// Returns tcpdump's default format on a little-endian host.
    pub fn new(link_type: u16) -> Self {
        Self { link_type, byte_order: ByteOrder::Little, is_nanosecond: false, snap_length: 256 << 10 }
    }

    /// Encodes a file with one record for each of `packets`, whose bytes `encode_packet` returns.
    pub fn encode(self, packets: &[Packet], encode_packet: impl Fn(&Packet) -> Vec<u8>) -> Vec<u8> {
        self.encode_many(packets, |packet| vec![encode_packet(packet)])
    }

    /// Encodes a file with any number of records for each of `packets`, all with that packet's timestamp.
    pub fn encode_many(self, packets: &[Packet], encode_packet: impl Fn(&Packet) -> Vec<Vec<u8>>) -> Vec<u8> {
        let order = self.byte_order;
        let magic = if self.is_nanosecond { 0xa1b2_3c4d } else { 0xa1b2_c3d4 };
        let mut file = order.encode_u32s(&[magic]);
        file.extend(order.encode_u16s(&[2, 4]));
        file.extend(order.encode_u32s(&[0, 0, self.snap_length as u32, self.link_type.into()]));
        for packet in packets {
            let seconds = packet.time.as_secs() as u32;
            let fraction = if self.is_nanosecond { packet.time.subsec_nanos() } else { packet.time.subsec_micros() };
            for data in encode_packet(packet) {
                let captured = &data[..data.len().min(self.snap_length)];
                file.extend(order.encode_u32s(&[seconds, fraction, captured.len() as u32, data.len() as u32]));
                file.extend(captured);
            }
        }
        file
    }
}
