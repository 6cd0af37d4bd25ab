//! Access to memory by the word. A plain copy from one map or packet into another becomes a call
//! of `memmove`, which goes byte by byte.

use core::ptr;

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

#[inline(always)]
pub fn are_equal<T: FromBytes>(this: &T, that: &T) -> bool {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    let (this, that) = (ptr::from_ref(this).cast::<u64>(), ptr::from_ref(that).cast::<u64>());
    let mut difference = 0;
    for word in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: both words are inside their `T`.
        difference |= unsafe { this.add(word).read_volatile() ^ that.add(word).read_volatile() };
    }
    difference == 0
}

/// A number that depends on every word.
#[inline(always)]
pub fn digest<T: FromBytes>(value: &T) -> u32 {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    let (words, mut digest) = (ptr::from_ref(value).cast::<u64>(), 0);
    for word in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: the word is inside its `T`.
        digest |= unsafe { words.add(word).read_volatile() };
    }
    digest as u32
}

/// Copies from one map to another, with no room needed on the stack.
#[inline(always)]
pub fn transfer<T: FromBytes>(from: &T, to: &mut T) {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    let (from, to) = (ptr::from_ref(from).cast::<u64>(), ptr::from_mut(to).cast::<u64>());
    for word in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: both words are inside their `T`, and any bytes are a valid one.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// One load of a word that others write.
#[inline(always)]
pub fn load<T: Copy>(word: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { ptr::read_volatile(word) }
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

/// # Safety
/// As for [`add`].
#[inline(always)]
pub unsafe fn add_wide(word: *mut u64, change: i64) {
    // SAFETY: by the caller's promise.
    unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) word, in(reg) change) };
}

/// Ends a function that returns nothing. Linux 5.10 refuses one that leaves a pointer to the stack
/// in the register for results.
#[inline(always)]
pub fn clear_result() {
    // SAFETY: the compiler is told that the register changes.
    unsafe { core::arch::asm!("r0 = 0", out("r0") _) };
}
