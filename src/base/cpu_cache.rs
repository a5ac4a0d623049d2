//! CPU cache hints. They affect speed only, never a result.

/// Prefetches every cache line that `value` occupies into the L1 data cache, without waiting for the loads.
#[inline]
pub fn prefetch<T>(value: &T) {
    const CACHE_LINE_SIZE: usize = 64;
    const L1_LOCALITY: i32 = 0;
    let start = std::ptr::from_ref(value).cast::<u8>();
    // The last byte is in one more cache line if `value` is not aligned to one.
    let last_offset = size_of::<T>() - 1;
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE_SIZE).chain([last_offset]) {
        branches::prefetch_read_data::<_, L1_LOCALITY>(start.wrapping_add(offset));
    }
}
