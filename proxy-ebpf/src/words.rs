//! Access to memory by the word. A plain copy from one map or packet into another becomes a call
//! of `memmove`, which goes byte by byte.

use zerocopy::FromBytes;

/// Reads a `T` in words of `W`.
///
/// # Safety
/// A whole `T` must be readable at `from`.
#[inline(always)]
pub unsafe fn read<T: FromBytes, W>(from: *const T) -> T {
    assert!(size_of::<T>().is_multiple_of(size_of::<W>()));
    let mut value = T::new_zeroed();
    for word in 0..size_of::<T>() / size_of::<W>() {
        // SAFETY: both words are inside their `T`, and any bytes are a valid one.
        unsafe {
            (&raw mut value)
                .cast::<W>()
                .add(word)
                .write_unaligned(from.cast::<W>().add(word).read_volatile())
        };
    }
    value
}

#[inline(always)]
pub fn copy<T: FromBytes>(from: &T) -> T {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    // SAFETY: the pointer comes from a reference.
    unsafe { read::<T, u64>(from) }
}

/// The one atomic operation that Linux 5.10 has.
///
/// # Safety
/// `word` must point into a map's value.
#[inline(always)]
pub unsafe fn add(word: *mut u32, change: i64) {
    // SAFETY: by the caller's promise.
    unsafe { core::arch::asm!("lock *(u32 *)({} + 0) += {}", in(reg) word, in(reg) change) };
}
