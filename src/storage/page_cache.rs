//! A write-back cache for a temporary file, so that small reads and writes at random offsets need no system call each.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

const PAGE_SIZE: usize = 8 << 10;
/// The number of cached pages. It is prime, so that offsets that differ by a power of two map to different slots.
const SLOT_COUNT: usize = 1021;

#[derive(Clone, Default)]
struct Slot {
    /// The index of the page in `bytes`, or `None` if the slot is unused.
    page_index: Option<u64>,
    bytes: Vec<u8>,
    is_dirty: bool,
    /// Whether the file has data other than fill bytes for this page.
    is_stored: bool,
}

/// A direct-mapped cache over a sparse file, in which bytes that were never written read as a fill byte.
pub struct PageCache {
    /// Each byte is stored XORed with `fill_byte`, so that the holes of the file read as fill bytes.
    file: File,
    fill_byte: u8,
    /// The length of the file in pages.
    file_page_count: u64,
    slots: Vec<Slot>,
}

impl PageCache {
    /// Creates a cache over `file`, which must be empty, and open for reading and writing.
    pub fn new(file: File, fill_byte: u8) -> Self {
        Self { file, fill_byte, file_page_count: 0, slots: vec![Slot::default(); SLOT_COUNT] }
    }

    /// Returns the bytes from `offset` to the end of its page.
    #[inline]
    pub fn get(&mut self, offset: u64) -> io::Result<&[u8]> {
        Ok(&self.load_slot(offset)?.bytes[offset as usize % PAGE_SIZE..])
    }

    /// Returns the bytes from `offset` to the end of its page, and marks that page as dirty.
    #[inline]
    pub fn get_mut(&mut self, offset: u64) -> io::Result<&mut [u8]> {
        let slot = self.load_slot(offset)?;
        slot.is_dirty = true;
        Ok(&mut slot.bytes[offset as usize % PAGE_SIZE..])
    }

    #[inline]
    fn load_slot(&mut self, offset: u64) -> io::Result<&mut Slot> {
        let page_index = offset / PAGE_SIZE as u64;
        let slot_index = (page_index % SLOT_COUNT as u64) as usize;
        if self.slots[slot_index].page_index != Some(page_index) {
            self.evict_page(slot_index)?;
            self.read_page(slot_index, page_index)?;
        }
        Ok(&mut self.slots[slot_index])
    }

    /// Empties the slot at `slot_index`, after writing its page to the file if it is dirty.
    #[cold]
    fn evict_page(&mut self, slot_index: usize) -> io::Result<()> {
        let slot = &mut self.slots[slot_index];
        let Some(page_index) = slot.page_index.take() else { return Ok(()) };
        let is_dirty = std::mem::take(&mut slot.is_dirty);
        // A page of fill bytes remains a hole, so that large replaced bodies use no disk space.
        if is_dirty && (slot.is_stored || !is_filled_with(&slot.bytes, self.fill_byte)) {
            xor_bytes(&mut slot.bytes, self.fill_byte);
            self.file.seek(SeekFrom::Start(page_index * PAGE_SIZE as u64))?;
            self.file.write_all(&slot.bytes)?;
            self.file_page_count = self.file_page_count.max(page_index + 1);
        }
        Ok(())
    }

    #[cold]
    fn read_page(&mut self, slot_index: usize, page_index: u64) -> io::Result<()> {
        let slot = &mut self.slots[slot_index];
        slot.bytes.clear();
        slot.bytes.resize(PAGE_SIZE, self.fill_byte);
        let is_in_file = page_index < self.file_page_count;
        if is_in_file {
            self.file.seek(SeekFrom::Start(page_index * PAGE_SIZE as u64))?;
            self.file.read_exact(&mut slot.bytes)?;
            xor_bytes(&mut slot.bytes, self.fill_byte);
        }
        slot.page_index = Some(page_index);
        slot.is_stored = is_in_file && !is_filled_with(&slot.bytes, self.fill_byte);
        Ok(())
    }
}

fn xor_bytes(bytes: &mut [u8], mask: u8) {
    for byte in bytes {
        *byte ^= mask;
    }
}

fn is_filled_with(bytes: &[u8], fill_byte: u8) -> bool {
    // Unlike `all`, a fold has no early exit and is vectorized.
    bytes.iter().fold(true, |is_filled, &byte| is_filled & (byte == fill_byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filled_page_uses_no_disk_space_but_overwrites_a_stored_page() {
        let mut cache = PageCache::new(tempfile::tempfile().unwrap(), b'x');
        for (byte, expected_file_length) in [(b'x', 0), (b'a', PAGE_SIZE), (b'x', PAGE_SIZE)] {
            cache.get_mut(0).unwrap().fill(byte);
            // This offset maps to the same slot, and evicts the first page.
            cache.get((SLOT_COUNT * PAGE_SIZE) as u64).unwrap();
            assert_eq!(cache.file.metadata().unwrap().len() as usize, expected_file_length);
            assert_eq!(cache.get(0).unwrap()[0], byte);
        }
    }
}
