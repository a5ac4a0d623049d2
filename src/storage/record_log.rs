//! An append-only log of numbered records in a temporary file, so that memory does not grow with the capture.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use super::compressor::Compressor;
use super::page::{Page, PageSummary};
use crate::base::Timestamp;

/// A page is closed once its records reach this many bytes. Reading one record from the file reads its whole page.
const PAGE_SIZE: usize = 128 << 10;
/// The number of decoded pages that are cached for random access.
const MAX_CACHED_PAGES: usize = 16;

/// The configuration of a [`RecordLog`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordLogOptions {
    /// Whether pages are compressed with zstd, on a dedicated thread.
    pub is_compressed: bool,
    /// The maximum file size in bytes. At that size the file wraps around, and the oldest pages are evicted.
    pub capacity: Option<u64>,
}

/// The location of a page in the file.
struct StoredPage {
    summary: PageSummary,
    file_offset: u64,
    /// The number of bytes that the page occupies in the file.
    stored_size: usize,
    /// The size in bytes of the encoded page before compression.
    encoded_size: usize,
}

/// The file of a log, and the index of the pages in it.
struct PageFile {
    file: File,
    capacity: u64,
    write_offset: u64,
    /// The pages that have not been overwritten, oldest first.
    index: VecDeque<StoredPage>,
}

impl PageFile {
    /// Writes `stored_bytes`, the stored form of `page`, over the oldest pages if the file is at its capacity.
    fn write_page(&mut self, page: &Page, stored_bytes: &[u8]) -> io::Result<()> {
        if self.write_offset + stored_bytes.len() as u64 > self.capacity {
            self.evict_pages_in(self.write_offset..u64::MAX);
            self.write_offset = 0;
        }
        let file_offset = self.write_offset;
        self.write_offset += stored_bytes.len() as u64;
        self.evict_pages_in(file_offset..self.write_offset);
        self.file.seek(SeekFrom::Start(file_offset))?;
        self.file.write_all(stored_bytes)?;
        self.index.push_back(StoredPage {
            summary: page.summary.clone(),
            file_offset,
            stored_size: stored_bytes.len(),
            encoded_size: page.bytes.len(),
        });
        Ok(())
    }

    fn evict_pages_in(&mut self, file_range: Range<u64>) {
        while self.index.pop_front_if(|oldest| file_range.contains(&oldest.file_offset)).is_some() {}
    }

    /// Replaces `buffer` with the stored bytes of `stored_page`.
    fn read_stored_bytes(&self, stored_page: &StoredPage, buffer: &mut Vec<u8>) -> io::Result<()> {
        let mut file = &self.file;
        buffer.resize(stored_page.stored_size, 0);
        file.seek(SeekFrom::Start(stored_page.file_offset))?;
        file.read_exact(buffer)
    }
}

/// A sequence of byte records, numbered from 0, with random access by number or time and sequential access by page.
///
/// The pages are, from oldest to newest: those in the file, those that are being compressed, and the open page.
pub struct RecordLog {
    page_file: PageFile,
    compressor: Option<Compressor>,
    /// Closed pages that stay readable in memory until the compressor returns them.
    compressing_pages: VecDeque<Page>,
    /// The reusable output buffer of the compressor.
    compressed_bytes: Vec<u8>,
    open_page: Page,
    /// Pages that were read from the file, most recently read first.
    page_cache: RefCell<VecDeque<Page>>,
    /// Creating a zstd context for each page would take a fifth of the time to decompress it.
    decompressor: RefCell<zstd::bulk::Decompressor<'static>>,
    write_error: Option<io::Error>,
}

impl RecordLog {
    /// Creates an empty log in `file`, which must be open for reading and writing.
    ///
    /// Fails only if `options` requests compression and its thread cannot be started.
    pub fn new(file: File, options: RecordLogOptions) -> io::Result<Self> {
        let capacity = options.capacity.unwrap_or(u64::MAX);
        Ok(Self {
            page_file: PageFile { file, capacity, write_offset: 0, index: VecDeque::new() },
            compressor: options.is_compressed.then(Compressor::spawn).transpose()?,
            compressing_pages: VecDeque::new(),
            compressed_bytes: Vec::new(),
            open_page: Page::default(),
            page_cache: RefCell::default(),
            decompressor: RefCell::default(),
            write_error: None,
        })
    }

    /// Adds the bytes that `write` appends to its argument as one record of less than 4 GiB, and returns the record's
    /// number. `write` must not modify the bytes that precede them.
    ///
    /// If a page cannot be written, the log evicts all pages in the file and continues; see [`Self::get_write_error`].
    #[inline]
    pub fn append_record(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u64 {
        self.get_writable_page().append_record(write)
    }

    /// Appends a record as [`Self::append_record`] does, and indexes it by `time` for [`Self::find_pages_near`].
    #[inline]
    pub fn append_timestamped_record(&mut self, time: Timestamp, write: impl FnOnce(&mut Vec<u8>)) -> u64 {
        let page = self.get_writable_page();
        page.include_time(time);
        page.append_record(write)
    }

    #[inline]
    fn get_writable_page(&mut self) -> &mut Page {
        if self.open_page.bytes.len() >= PAGE_SIZE {
            self.close_page();
        }
        &mut self.open_page
    }

    #[cold]
    fn close_page(&mut self) {
        let next_number = self.get_next_number();
        self.open_page.append_length_table();
        if let Err(error) = self.store_open_page() {
            // Restarting at offset 0 reuses the disk space that the file already has.
            self.page_file.write_offset = 0;
            self.page_file.index.clear();
            self.write_error = Some(error);
        }
        self.open_page.reset_to(next_number);
    }

    /// Writes the open page, or queues it for compression and writes the oldest queued page in its place. Afterwards
    /// `open_page` is a page whose buffers are free for reuse.
    fn store_open_page(&mut self) -> io::Result<()> {
        let Some(compressor) = &mut self.compressor else {
            return self.page_file.write_page(&self.open_page, &self.open_page.bytes);
        };
        let compression_result = compressor.exchange_page(&self.open_page.bytes, &mut self.compressed_bytes);
        self.compressing_pages.push_back(std::mem::take(&mut self.open_page));
        let is_queue_full = self.compressing_pages.len() > Compressor::QUEUE_LENGTH;
        let Some(oldest_page) = self.compressing_pages.pop_front_if(|_| is_queue_full) else {
            return compression_result;
        };
        self.open_page = oldest_page;
        compression_result?;
        self.page_file.write_page(&self.open_page, &self.compressed_bytes)
    }

    /// Returns the latest error, such as a full disk, that caused records to be lost.
    pub fn get_write_error(&self) -> Option<&io::Error> {
        self.write_error.as_ref()
    }

    /// Fails with a copy of [`Self::get_write_error`] if records were lost.
    pub fn check_write_error(&self) -> io::Result<()> {
        self.get_write_error().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }

    /// Returns the number that the next appended record will have.
    #[inline]
    pub fn get_next_number(&self) -> u64 {
        self.open_page.summary.record_numbers.end
    }

    /// Returns the numbers of the records that have not been evicted.
    #[inline]
    pub fn get_number_range(&self) -> Range<u64> {
        self.get_oldest_summary().record_numbers.start..self.get_next_number()
    }

    /// Returns the earliest time of the oldest retained page, or `None` if no record has been evicted.
    pub fn get_retention_start(&self) -> Option<Timestamp> {
        let oldest = self.get_oldest_summary();
        (oldest.record_numbers.start > 0).then_some(oldest.min_time)
    }

    #[inline]
    fn get_oldest_summary(&self) -> &PageSummary {
        self.iter_summaries().next().unwrap_or(&self.open_page.summary)
    }

    fn iter_pages_in_memory(&self) -> impl DoubleEndedIterator<Item = &Page> {
        self.compressing_pages.iter().chain([&self.open_page])
    }

    /// Iterates over the summaries of all retained pages, oldest first.
    fn iter_summaries(&self) -> impl DoubleEndedIterator<Item = &PageSummary> {
        let stored_summaries = self.page_file.index.iter().map(|stored_page| &stored_page.summary);
        stored_summaries.chain(self.iter_pages_in_memory().map(|page| &page.summary))
    }

    /// Returns the record numbers of each page whose time range contains `time`, or else of the last page before
    /// `time`.
    pub fn find_pages_near(&self, time: Timestamp) -> Vec<Range<u64>> {
        let mut summaries: Vec<_> =
            self.iter_summaries().filter(|summary| summary.get_time_range().contains(&time)).collect();
        if summaries.is_empty() {
            summaries.extend(self.iter_summaries().rfind(|summary| summary.max_time < time));
        }
        summaries.into_iter().map(|summary| summary.record_numbers.clone()).collect()
    }

    /// Returns a copy of the record `number`, or `None` if it does not exist, was evicted or cannot be read.
    pub fn get(&self, number: u64) -> Option<Vec<u8>> {
        let mut page_cache = self.page_cache.borrow_mut();
        if let Some(record) = page_cache.iter().chain(self.iter_pages_in_memory()).find_map(|page| page.get(number)) {
            return Some(record.to_vec());
        }
        let index = &self.page_file.index;
        let stored_page = index.get(index.partition_point(|page| page.summary.record_numbers.end <= number))?;
        let mut page = Page::default();
        self.load_page(stored_page, &mut page).ok()?;
        let record = page.get(number).map(Vec::from);
        page_cache.truncate(MAX_CACHED_PAGES - 1);
        page_cache.push_front(page);
        record
    }

    /// Returns the number of retained pages, including the open page, which may be empty.
    pub fn get_page_count(&self) -> usize {
        self.page_file.index.len() + self.compressing_pages.len() + 1
    }

    /// Reads the retained page at `page_index` (0 is the oldest) into the buffers of `page`, for a sequential scan.
    ///
    /// Fails if records were lost to a write error, so that a scan never silently omits any. The exclusive borrow lets
    /// another thread do the scan, since the log is `Send` but not `Sync`.
    pub fn read_page(&mut self, page_index: usize, page: &mut Page) -> io::Result<()> {
        self.check_write_error()?;
        if let Some(stored_page) = self.page_file.index.get(page_index) {
            return self.load_page(stored_page, page);
        }
        let page_in_memory = self.iter_pages_in_memory().nth(page_index - self.page_file.index.len());
        page.copy_from(page_in_memory.expect("`page_index` must be less than the page count"));
        Ok(())
    }

    fn load_page(&self, stored_page: &StoredPage, page: &mut Page) -> io::Result<()> {
        self.page_file.read_stored_bytes(stored_page, &mut page.bytes)?;
        if self.compressor.is_some() {
            page.bytes = self.decompressor.borrow_mut().decompress(&page.bytes, stored_page.encoded_size)?;
        }
        page.summary = stored_page.summary.clone();
        page.parse_length_table().ok_or_else(|| {
            let message = format!("the page at offset {} of the temporary file is corrupt", stored_page.file_offset);
            io::Error::new(io::ErrorKind::InvalidData, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use super::*;

    const RECORD_COUNT: u64 = 5000;

    /// Returns up to 1,600 incompressible bytes that depend only on `number`.
    fn generate_record(number: u64) -> Vec<u8> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        (0..number % 200).flat_map(|index| hasher.hash_one((number, index)).to_le_bytes()).collect()
    }

    fn fill_log(file: File, options: RecordLogOptions) -> RecordLog {
        let mut log = RecordLog::new(file, options).unwrap();
        for number in 0..RECORD_COUNT {
            let write = |bytes: &mut Vec<u8>| bytes.extend(generate_record(number));
            assert_eq!(log.append_timestamped_record(Timestamp::from_nanos(number), write), number);
        }
        log
    }

    fn scan_records(log: &mut RecordLog) -> io::Result<Vec<Vec<u8>>> {
        let mut page = Page::default();
        let mut records = Vec::new();
        for page_index in 0..log.get_page_count() {
            log.read_page(page_index, &mut page)?;
            records.extend(page.iter().map(Vec::from));
        }
        Ok(records)
    }

    #[test]
    fn records_are_readable_by_number_by_time_and_in_sequence() {
        for is_compressed in [false, true] {
            let mut log = fill_log(tempfile::tempfile().unwrap(), RecordLogOptions { is_compressed, capacity: None });
            assert_eq!(log.get_number_range(), 0..RECORD_COUNT);
            assert_eq!(log.get_retention_start(), None);
            assert_eq!(log.get(RECORD_COUNT), None);
            assert!((0..RECORD_COUNT).rev().all(|number| log.get(number) == Some(generate_record(number))));
            assert!(matches!(&log.find_pages_near(Timestamp::from_nanos(1234))[..], [page] if page.contains(&1234)));
            assert!(scan_records(&mut log).unwrap().into_iter().eq((0..RECORD_COUNT).map(generate_record)));
        }
    }

    #[test]
    fn bounded_log_retains_the_newest_records_within_its_capacity() {
        let options = RecordLogOptions { is_compressed: true, capacity: Some(1 << 20) };
        let log = fill_log(tempfile::tempfile().unwrap(), options);
        let retained = log.get_number_range();
        assert!(log.page_file.file.metadata().unwrap().len() <= 1 << 20);
        assert!((2500..3500).contains(&retained.start), "{retained:?}");
        assert_eq!(log.get_retention_start(), Some(Timestamp::from_nanos(retained.start)));
        assert_eq!(log.get(retained.start - 1), None);
        assert!(retained.into_iter().all(|number| log.get(number) == Some(generate_record(number))));
    }

    #[test]
    fn record_may_exceed_the_page_size() {
        let records = [vec![1; 3 * PAGE_SIZE], Vec::new(), vec![2; 10]];
        let mut log = RecordLog::new(tempfile::tempfile().unwrap(), RecordLogOptions::default()).unwrap();
        for record in &records {
            log.append_record(|bytes| bytes.extend(record));
        }
        assert_eq!(scan_records(&mut log).unwrap(), records);
    }

    #[test]
    fn write_error_fails_a_scan_but_retains_the_newest_records() {
        for is_compressed in [false, true] {
            let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
            let read_only_file = File::open(&path).unwrap();
            let mut log = fill_log(read_only_file, RecordLogOptions { is_compressed, capacity: None });
            assert!(log.get_write_error().is_some());
            assert!(scan_records(&mut log).is_err());
            assert_eq!(log.get(0), None);
            assert_eq!(log.get(RECORD_COUNT - 1), Some(generate_record(RECORD_COUNT - 1)));
        }
    }
}
