//! Writes the `-w` file, which other processes can read or copy at any time, and which survives a kill.
//!
//! The file only ever grows, by whole records. A ring also writes its newest records to a successor without a name,
//! which atomically replaces the file once it holds half of the size limit. A reader that has opened the file
//! therefore never sees a byte change.

use std::fs::File;
use std::io::{self, Write};
use std::thread::JoinHandle;

use super::pcap_writer::{PacketWriter, PcapRecord, WRITE_BUFFER_SIZE, encode_file_header};

/// The location of a [`PcapFileWriter`]'s file.
pub trait CaptureStorage: Send {
    /// Creates an empty file that has no name yet.
    fn create_file(&self) -> io::Result<File>;

    /// Replaces the stored capture with `file`, which came from [`Self::create_file`]. Returns a handle that appends to
    /// the new capture.
    fn publish_file(&mut self, file: File) -> io::Result<File>;
}

/// A pcap file that ends with a whole record.
struct RecordFile {
    file: File,
    size: u64,
}

impl RecordFile {
    fn create(storage: &dyn CaptureStorage, content: &[u8]) -> io::Result<Self> {
        let mut file = Self { file: storage.create_file()?, size: 0 };
        file.append_records(content)?;
        Ok(file)
    }

    fn append_records(&mut self, records: &[u8]) -> io::Result<()> {
        // A full disk can accept part of a record.
        self.file.write_all(records).inspect_err(|_| _ = self.file.set_len(self.size))?;
        self.size += records.len() as u64;
        Ok(())
    }
}

/// A pcap writer with an optional size limit. It must not be used after an error.
pub struct PcapFileWriter {
    storage: Box<dyn CaptureStorage>,
    header: Vec<u8>,
    current: RecordFile,
    is_published: bool,
    /// The file that replaces `current` at the next rotation. It exists once `current` is half full.
    successor: Option<RecordFile>,
    /// The records that are still to be appended to both files.
    buffer: Vec<u8>,
    max_size: u64,
    /// The thread that closes the most recently replaced file. Freeing its blocks can take seconds.
    closing_thread: Option<JoinHandle<()>>,
    has_wrapped: bool,
}

impl PcapFileWriter {
    /// Prepares a capture of at most `max_size` bytes. `storage` is unchanged until [`Self::publish_file`].
    pub fn new(storage: Box<dyn CaptureStorage>, link_type: u16, max_size: Option<u64>) -> io::Result<Self> {
        let header = encode_file_header(link_type)?;
        Ok(Self {
            current: RecordFile::create(&*storage, &header)?,
            storage,
            header,
            is_published: false,
            successor: None,
            buffer: Vec::new(),
            max_size: max_size.unwrap_or(u64::MAX),
            closing_thread: None,
            has_wrapped: false,
        })
    }

    /// Replaces the previous contents of the storage with this capture. Further calls do nothing.
    pub fn publish_file(&mut self) -> io::Result<()> {
        if !self.is_published {
            self.current.file = self.storage.publish_file(self.current.file.try_clone()?)?;
            self.is_published = true;
        }
        Ok(())
    }

    /// Returns whether the ring has discarded packets, which shifts the packet numbers in the file.
    pub fn has_wrapped(&self) -> bool {
        self.has_wrapped
    }

    /// Replaces the file with its successor, if it has one, and starts the next successor.
    #[cold]
    fn rotate_files(&mut self) -> io::Result<()> {
        self.flush_packets()?;
        if let Some(RecordFile { file, size }) = self.successor.take() {
            let published = RecordFile { file: self.storage.publish_file(file)?, size };
            let replaced = std::mem::replace(&mut self.current, published);
            self.has_wrapped = true;
            if let Some(previous_thread) = self.closing_thread.replace(std::thread::spawn(|| drop(replaced))) {
                _ = previous_thread.join();
            }
        }
        self.successor = Some(RecordFile::create(&*self.storage, &self.header)?);
        Ok(())
    }

    /// Replaces the file with one that holds only `record`, which does not fit beside the newer half.
    #[cold]
    fn write_large_record(&mut self, record: PcapRecord<'_>) -> io::Result<()> {
        let mut content = self.header.clone();
        record.encode_into(&mut content);
        self.successor = Some(RecordFile::create(&*self.storage, &content)?);
        self.rotate_files()
    }
}

impl PacketWriter for PcapFileWriter {
    fn write_packet(&mut self, _link_type: u16, record: PcapRecord<'_>) -> io::Result<()> {
        let record = record.truncate_to(self.max_size - self.header.len() as u64);
        let get_new_size = |file: &RecordFile, buffer: &[u8]| file.size + buffer.len() as u64 + record.get_length();
        if get_new_size(self.successor.as_ref().unwrap_or(&self.current), &self.buffer) > self.max_size / 2
            || get_new_size(&self.current, &self.buffer) > self.max_size
        {
            self.rotate_files()?;
            if get_new_size(&self.current, &self.buffer) > self.max_size {
                return self.write_large_record(record);
            }
        }
        record.encode_into(&mut self.buffer);
        if self.buffer.len() >= WRITE_BUFFER_SIZE {
            self.flush_packets()?;
        }
        Ok(())
    }

    fn flush_packets(&mut self) -> io::Result<()> {
        for file in std::iter::once(&mut self.current).chain(&mut self.successor) {
            file.append_records(&self.buffer)?;
        }
        self.buffer.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use pcap_file::pcap::PcapReader;

    use super::*;
    use crate::base::Timestamp;

    /// Publishes by copying, because a portable test cannot link a file that has no name.
    struct CopyingStorage(PathBuf);

    impl CaptureStorage for CopyingStorage {
        fn create_file(&self) -> io::Result<File> {
            tempfile::tempfile()
        }

        fn publish_file(&mut self, mut file: File) -> io::Result<File> {
            let mut published = File::create(&self.0)?;
            io::Seek::rewind(&mut file)?;
            io::copy(&mut file, &mut published)?;
            Ok(published)
        }
    }

    #[test]
    fn ring_file_always_ends_with_the_latest_packets_within_its_size() {
        const MAX_SIZE: usize = 2_000;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("ring.pcap");
        let mut writer = PcapFileWriter::new(Box::new(CopyingStorage(path.clone())), 1, Some(MAX_SIZE as u64)).unwrap();
        assert!(!path.exists());
        writer.publish_file().unwrap();
        for number in 0..250 {
            // The last packets exceed half of the ring, and some all of it.
            let max_length = if number < 200 { 300 } else { 3_000 };
            let data = vec![number; 10 + usize::from(number) * 137 % max_length];
            let record = PcapRecord { time: Timestamp::default(), original_length: data.len() as u32, data: &data };
            writer.write_packet(1, record).unwrap();
            writer.flush_packets().unwrap();
            let content = std::fs::read(&path).unwrap();
            let mut reader = PcapReader::new(&content[..]).unwrap();
            let retained: Vec<_> = std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data()[0])).collect();
            assert_eq!(retained, Vec::from_iter(retained[0]..=number));
            assert_eq!(writer.has_wrapped(), retained[0] > 0);
            assert!(content.len() <= MAX_SIZE, "{} bytes", content.len());
            assert!(!(20..200).contains(&number) || content.len() > MAX_SIZE / 2, "{} bytes", content.len());
        }
    }
}
