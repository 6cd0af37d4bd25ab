//! A BPF array in our address space, so that a write costs no system call. aya 0.14 has no mmap of
//! arrays.

use std::{
    io,
    marker::PhantomData,
    os::fd::{AsFd as _, AsRawFd as _},
    sync::atomic::{AtomicU64, Ordering},
};

use aya::{Pod, maps::IterableMap as _};
use memmap2::{MmapOptions, MmapRaw};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::map::Array;

const WORD: usize = size_of::<u64>();

/// Programs read it at any time, so every access is to a whole, aligned word.
pub struct MappedArray<T> {
    memory: MmapRaw,
    element: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable + Pod> MappedArray<T> {
    const WORDS: usize = {
        assert!(size_of::<T>().is_multiple_of(WORD), "the kernel pads elements to whole words");
        size_of::<T>() / WORD
    };

    pub fn new(array: &Array<T>) -> io::Result<Self> {
        let len = array.len() as usize * size_of::<T>();
        let memory = MmapOptions::new().len(len).map_raw(array.map().fd().as_fd().as_raw_fd())?;
        Ok(Self { memory, element: PhantomData })
    }

    pub fn len(&self) -> u32 {
        (self.memory.len() / size_of::<T>()) as u32
    }

    fn words(&self, index: u32, count: usize) -> Option<&[AtomicU64]> {
        // SAFETY: the mapping is page-aligned and lives as long as `self`. Atomics allow others to
        // write to it meanwhile.
        let all = unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast::<AtomicU64>(),
                self.memory.len() / WORD,
            )
        };
        all.get(index as usize * Self::WORDS..)?.get(..count * Self::WORDS)
    }

    /// # Panics
    /// If `offset`, in bytes, is past the first element.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words(0, 1).unwrap_or_default()[offset / WORD]
    }

    pub fn get(&self, index: u32) -> Option<T> {
        let mut value = T::new_zeroed();
        let (chunks, _) = value.as_mut_bytes().as_chunks_mut::<WORD>();
        for (chunk, word) in chunks.iter_mut().zip(self.words(index, 1)?) {
            *chunk = word.load(Ordering::Acquire).to_ne_bytes();
        }
        Some(value)
    }

    /// Whether the elements from `index` on are exactly `values`.
    pub fn holds(&self, index: u32, values: &[T]) -> bool {
        // With no branch, the reads of one stretch overlap.
        let differ =
            |all, (word, value): (&AtomicU64, u64)| all | word.load(Ordering::Relaxed) ^ value;
        self.words(index, values.len())
            .is_some_and(|words| words.iter().zip(as_words(values)).fold(0, differ) == 0)
    }

    /// Stores word by word, each after everything written before it.
    ///
    /// # Panics
    /// If `values` reach past the end.
    pub fn store(&self, index: u32, values: &[T]) {
        let words = self.words(index, values.len()).expect("a write past the end of a BPF array");
        for (word, value) in words.iter().zip(as_words(values)) {
            word.store(value, Ordering::Release);
        }
    }
}

fn as_words<T: IntoBytes + Immutable>(values: &[T]) -> impl Iterator<Item = u64> {
    values.as_bytes().as_chunks::<WORD>().0.iter().map(|chunk| u64::from_ne_bytes(*chunk))
}
