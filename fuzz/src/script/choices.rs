//! Turns the fuzzer's bytes into choices from small sets of values.

use amqpscope::base::Side;

/// The unread bytes of a script. Each choice consumes one byte, and reads 0 after the end.
#[derive(Clone, Copy)]
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read_byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn choose<T: Copy>(&mut self, values: &[T]) -> T {
        values[usize::from(self.read_byte()) % values.len()]
    }

    pub fn choose_bool(&mut self) -> bool {
        self.read_byte() & 1 == 1
    }

    /// Returns `true` for one in `denominator` byte values. It is `false` after the end of the script.
    pub fn is_one_in(&mut self, denominator: u8) -> bool {
        self.read_byte() % denominator == denominator - 1
    }

    pub fn choose_side(&mut self) -> Side {
        self.choose(&Side::BOTH)
    }

    /// Chooses a name that is plain, has a meaning to the broker, needs escaping, or contains a password.
    pub fn choose_name(&mut self) -> &'static [u8] {
        self.choose(&[
            &b"a"[..],
            b"",
            b"b",
            b"a.b",
            b"a.#",
            b"*.b",
            b"amq.gen-1",
            b"amq.rabbitmq.reply-to",
            b"amq.direct",
            b"\x1b[2J\xe2\x80\xae\xff\n",
            "größe-注文".as_bytes(),
            b"amqp://app:correct-horse-battery@host/",
        ])
    }

    pub fn choose_number(&mut self) -> u32 {
        self.choose(&[0, 1, 2, 3, 10, 1000, 70_000, u32::MAX])
    }

    /// Chooses `value`, one of its neighbors, or a boundary of the `u64` range.
    pub fn choose_near(&mut self, value: u64) -> u64 {
        self.choose(&[
            value,
            value,
            value.wrapping_sub(1),
            value.wrapping_sub(2),
            value.wrapping_add(1),
            0,
            1,
            u64::MAX,
        ])
    }

    /// Chooses a body that is JSON, empty, MessagePack, an escape sequence, or a run of frame-end bytes.
    pub fn choose_body(&mut self) -> &'static [u8] {
        self.choose(&[&b"{\"order\": 1}"[..], b"", b"\x81\xa1a\x01", b"\x1b[2J\xff", &[0xce; 300]])
    }
}
