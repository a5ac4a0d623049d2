//! The exit codes other than 0. Scripts depend on their values.

/// `check` failed, or `diff` found a difference.
pub const EXIT_CHECK_FAILED: u8 = 1;
/// The command could not complete, or the capture was too incomplete for a result. clap uses the same code.
pub const EXIT_ERROR: u8 = 2;
