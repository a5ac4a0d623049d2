//! The record-level state of one TLS connection: its hellos, its keys, and the reason when decryption fails.

use super::cipher::{CipherSuite, MASTER_SECRET_LENGTH, TrafficKey};
use super::context::TlsContext;
use super::deframer::{ALERT, APPLICATION_DATA, CHANGE_CIPHER_SPEC, HANDSHAKE, TlsRecord};
use super::event::{DecryptionError, TlsAlert, TlsEvent, TlsVersion};
use super::hello::{Hello, HelloReader, ServerHello};
use super::keylog::{KeyLog, Random, SecretLabel};
use super::record_decryptor::{DecryptionAttempt, RecordDecryptor};
use crate::base::{PacketRef, PerSide, Side};
use crate::stream::{EmitOutput, GapCause, TransformOutput};

/// The key is considered wrong after this many consecutive records fail to decrypt. The value exceeds the number of
/// records in a TLS 1.3 handshake, all of which fail if the key log omits the handshake secrets.
const MAX_CONSECUTIVE_FAILURES: u8 = 16;
/// The value of an alert's level field that marks it as fatal.
const FATAL_ALERT_LEVEL: u8 = 2;

/// The error for a record whose key is not in the key log yet. The caller must process the record again later.
pub struct KeyPending;

/// The direction of a record, and the packet that completed it.
#[derive(Clone, Copy)]
pub struct RecordOrigin {
    pub sender: Side,
    pub packet_ref: PacketRef,
    /// Whether a write of the sender ends with the record.
    pub ends_write: bool,
}

/// The fields of a `ClientHello` that select the keys.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ClientHello {
    /// The direction of the TLS client. Without a captured SYN, it can differ from the source's [`Side::Client`].
    sender: Side,
    random: Random,
}

/// Decrypts and interprets the records of both directions of a connection.
#[derive(Default)]
pub struct SessionState {
    client_hello: Option<ClientHello>,
    server_hello: Option<ServerHello>,
    directions: PerSide<DirectionState>,
    /// Whether a wait for a key has timed out. After that, a record without a key is skipped immediately.
    pub is_key_timeout_expired: bool,
}

/// The part of [`SessionState`] that belongs to one direction.
#[derive(Default)]
struct DirectionState {
    hello_reader: HelloReader,
    decryptor: RecordDecryptor,
    /// Whether a `ChangeCipherSpec` of TLS 1.2 or earlier was sent, after which records of every type are encrypted.
    is_protected: bool,
    /// Whether the key for application data was found in the key log.
    has_key: bool,
    /// The number of consecutive records that failed to decrypt although their key was found.
    failure_count: u8,
    last_failure: PacketRef,
    /// The last [`TlsEvent::Decrypting`] or [`TlsEvent::DecryptionFailed`] that was emitted.
    reported_status: Option<TlsEvent>,
}

impl SessionState {
    /// Registers that up to `record_count` records of `sender` were lost or not decrypted.
    pub fn skip_records(&mut self, sender: Side, record_count: u64) {
        let DirectionState { decryptor, hello_reader, .. } = &mut self.directions[sender];
        decryptor.max_skipped_records = decryptor.max_skipped_records.saturating_add(record_count);
        *hello_reader = HelloReader::default();
    }

    /// Decrypts `record` if it is encrypted, and emits its application data or its event.
    pub fn process_record(
        &mut self,
        record: TlsRecord<'_>,
        origin: RecordOrigin,
        context: &mut TlsContext,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) -> Result<(), KeyPending> {
        let RecordOrigin { sender, packet_ref, .. } = origin;
        if record.get_content_type() != APPLICATION_DATA && !self.directions[sender].is_protected {
            self.handle_plaintext(record.get_content_type(), record.get_payload(), origin, emit);
            return Ok(());
        }
        let key_error = self.load_keys(sender, &context.key_log).err();
        let version = self.get_version();
        let direction = &mut self.directions[sender];
        if direction.failure_count == MAX_CONSECUTIVE_FAILURES {
            return Ok(());
        }
        // The handshake key can decrypt a record even if the key for application data is missing.
        let attempt = direction.decryptor.decrypt_record(record, &mut context.plaintext);
        let is_decrypted = matches!(attempt, DecryptionAttempt::Decrypted { .. });
        if key_error == Some(DecryptionError::NoKey) && !self.is_key_timeout_expired && !is_decrypted {
            return Err(KeyPending);
        }
        direction.decryptor.accrue_budget(record);

        let status = match (attempt, key_error) {
            (DecryptionAttempt::Decrypted { .. }, _) => {
                direction.failure_count = 0;
                direction.decryptor.has_switched_key.then_some(TlsEvent::Decrypting)
            }
            (_, Some(error)) => Some(TlsEvent::DecryptionFailed(error)),
            (DecryptionAttempt::Failed, None) => direction.handle_decryption_failure(record, origin, version, emit),
            (DecryptionAttempt::OverBudget, None) => None,
        };
        if let Some(status) = status {
            direction.report_status(status, sender, packet_ref, emit);
        }
        match attempt {
            DecryptionAttempt::Decrypted { content_type } => {
                self.handle_plaintext(content_type, &context.plaintext, origin, emit);
            }
            DecryptionAttempt::Failed | DecryptionAttempt::OverBudget => self.skip_records(sender, 1),
        }
        Ok(())
    }

    /// Reports a wrong key for each direction that has failures but no status. Call this at the end of the stream, when
    /// missing handshake secrets can no longer explain the failures.
    pub fn report_pending_failures(&mut self, emit: &mut impl EmitOutput<TlsEvent>) {
        for sender in Side::BOTH {
            let direction = &mut self.directions[sender];
            if direction.failure_count > 0 && direction.reported_status.is_none() {
                let status = TlsEvent::DecryptionFailed(DecryptionError::WrongKey);
                direction.report_status(status, sender, direction.last_failure, emit);
            }
        }
    }

    fn get_version(&self) -> Option<TlsVersion> {
        self.server_hello.as_ref().map(|hello| hello.version)
    }

    /// Derives the keys of `sender` from `key_log`, unless its key for application data is loaded already.
    fn load_keys(&mut self, sender: Side, key_log: &KeyLog) -> Result<(), DecryptionError> {
        let DirectionState { decryptor, has_key, .. } = &mut self.directions[sender];
        if *has_key {
            return Ok(());
        }
        let (client_hello, server_hello) =
            self.client_hello.zip(self.server_hello).ok_or(DecryptionError::HandshakeMissing)?;
        let suite = CipherSuite::from_id(server_hello.version, server_hello.cipher)
            .ok_or(DecryptionError::UnsupportedCipher)?;
        let role = if sender == client_hello.sender { Side::Client } else { Side::Broker };
        if server_hello.version == TlsVersion::TLS_1_3 {
            let derive_key = |label| {
                let secret = key_log.get_secret(client_hello.random, label, suite.get_secret_length())?;
                TrafficKey::derive_tls_1_3(suite, secret)
            };
            if decryptor.current_key.is_none() {
                decryptor.current_key = derive_key(SecretLabel::Handshake(role));
            }
            decryptor.next_key = derive_key(SecretLabel::Traffic(role));
        } else if let Some(secret) = key_log.get_secret(client_hello.random, SecretLabel::Master, MASTER_SECRET_LENGTH)
        {
            let randoms = PerSide::new(client_hello.random, server_hello.random);
            decryptor.next_key = TrafficKey::derive_tls_1_2(suite, secret, randoms, role);
        }
        *has_key = decryptor.next_key.is_some();
        if *has_key { Ok(()) } else { Err(DecryptionError::NoKey) }
    }

    /// Interprets the `content` of a record that was decrypted or sent in plaintext.
    fn handle_plaintext(
        &mut self,
        content_type: u8,
        content: &[u8],
        origin: RecordOrigin,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) {
        let RecordOrigin { sender, packet_ref, ends_write } = origin;
        let version = self.get_version();
        match (content_type, content) {
            (APPLICATION_DATA, [_, ..]) => {
                emit(sender, packet_ref, TransformOutput::Data { bytes: content, ends_write })
            }
            // TLS 1.3 sends this message only for middlebox compatibility. TLS 1.2 repeats it after a renegotiation.
            (CHANGE_CIPHER_SPEC, [1]) if version.is_some_and(|version| version != TlsVersion::TLS_1_3) => {
                let direction = &mut self.directions[sender];
                direction.decryptor = RecordDecryptor::default();
                direction.is_protected = true;
                direction.has_key = false;
            }
            (ALERT, &[level, code]) => {
                let alert = TlsAlert { code, is_fatal: level == FATAL_ALERT_LEVEL };
                emit(sender, packet_ref, TransformOutput::Event(TlsEvent::Alert(alert)));
            }
            (HANDSHAKE, _) if version != Some(TlsVersion::TLS_1_3) => {
                if let Some(event) = self.handle_handshake_fragment(sender, content) {
                    emit(sender, packet_ref, TransformOutput::Event(event));
                }
            }
            _ => {}
        }
    }

    /// Stores the hello that `fragment` completes, and returns its event.
    fn handle_handshake_fragment(&mut self, sender: Side, fragment: &[u8]) -> Option<TlsEvent> {
        match self.directions[sender].hello_reader.push_fragment(fragment)? {
            Hello::Client { random, server_name, application_protocol } => {
                let hello = ClientHello { sender, random };
                // After a `HelloRetryRequest`, the client repeats its hello with the same random.
                let is_repeated = self.client_hello.replace(hello) == Some(hello);
                (!is_repeated).then_some(TlsEvent::ClientHello { server_name, application_protocol })
            }
            Hello::Server(hello) => {
                self.server_hello = Some(hello);
                Some(TlsEvent::ServerHello { version: hello.version, cipher: hello.cipher })
            }
        }
    }
}

impl DirectionState {
    /// Handles a `record` that failed to decrypt although its key was found. Returns the status to report, if the
    /// failure proves that the key is wrong.
    #[cold]
    fn handle_decryption_failure(
        &mut self,
        record: TlsRecord<'_>,
        origin: RecordOrigin,
        version: Option<TlsVersion>,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) -> Option<TlsEvent> {
        self.failure_count += 1;
        self.last_failure = origin.packet_ref;
        let is_key_verified = self.decryptor.has_switched_key;
        // If the key is correct and no loss precedes the record, the record itself is corrupt.
        if is_key_verified && self.decryptor.max_skipped_records == 0 {
            let gap = TransformOutput::Gap { length: record.get_length() as u32, cause: GapCause::Lost };
            emit(origin.sender, origin.packet_ref, gap);
        }
        let lacks_handshake_key = version == Some(TlsVersion::TLS_1_3) && self.decryptor.current_key.is_none();
        let is_key_wrong = self.failure_count == MAX_CONSECUTIVE_FAILURES || !(is_key_verified || lacks_handshake_key);
        is_key_wrong.then_some(TlsEvent::DecryptionFailed(DecryptionError::WrongKey))
    }

    /// Emits `status` if it differs from the last one. A failure also interrupts the plaintext stream.
    #[inline]
    fn report_status(
        &mut self,
        status: TlsEvent,
        sender: Side,
        packet_ref: PacketRef,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) {
        if self.reported_status.as_ref() == Some(&status) {
            return;
        }
        let is_failure = matches!(status, TlsEvent::DecryptionFailed(_));
        self.reported_status = Some(status.clone());
        emit(sender, packet_ref, TransformOutput::Event(status));
        if is_failure {
            emit(sender, packet_ref, TransformOutput::Discontinuity);
        }
    }
}
