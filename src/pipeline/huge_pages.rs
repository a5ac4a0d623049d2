//! Suspends transparent huge pages while the pipeline allocates its buffers.
//!
//! Those buffers are scattered over the allocator's segments, so huge pages double the memory that they take: about
//! 11 MB more. The large arrays that are allocated later are dense, and faster with huge pages.

/// Keeps the kernel from giving the process new huge pages until it is dropped.
pub(super) struct HugePageSuspension(());

impl HugePageSuspension {
    /// Returns `None` if huge pages are already disabled, or if the platform cannot disable them.
    pub fn start() -> Option<Self> {
        if replace_disabled_flag(true)? { None } else { Some(Self(())) }
    }
}

impl Drop for HugePageSuspension {
    fn drop(&mut self) {
        replace_disabled_flag(false);
    }
}

/// Sets whether huge pages are disabled for the process, and returns the previous value if that has succeeded.
#[cfg(target_os = "linux")]
fn replace_disabled_flag(is_disabled: bool) -> Option<bool> {
    let was_disabled = nix::sys::prctl::get_thp_disable().ok()?;
    if was_disabled != is_disabled {
        nix::sys::prctl::set_thp_disable(is_disabled).ok()?;
    }
    Some(was_disabled)
}

#[cfg(not(target_os = "linux"))]
fn replace_disabled_flag(_is_disabled: bool) -> Option<bool> {
    None
}
