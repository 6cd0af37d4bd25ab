//! The order in which CPUs see each other's writes. Linux 5.10 gives programs no barrier and no
//! acquiring load, so these stand in. docs/architecture.md says where each is needed, and why.

use aya_ebpf::{
    Global,
    bindings::bpf_spin_lock,
    btf_maps::Array,
    helpers::generated::{
        bpf_get_smp_processor_id, bpf_spin_lock as lock, bpf_spin_unlock as unlock,
    },
    macros::btf_map,
};

const LOCKS: usize = 256;

/// The agent clears it on x86, which keeps loads in order, and stores too.
#[unsafe(no_mangle)]
static IS_WEAKLY_ORDERED: Global<u32> = Global::new(1);

/// Flows share these, since Linux 5.10 allows no lock in a map of maps.
#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static flow_locks: Array<Lock, LOCKS> = Array::new();

/// It fills a cache line.
#[repr(C)]
struct Lock {
    lock: bpf_spin_lock,
    _pad: [u32; 15],
}

/// Runs `step`, which may call nothing, apart from all other steps with this number.
#[inline(always)]
pub fn locked<T>(number: u32, step: impl FnOnce() -> T) -> Option<T> {
    let place = flow_locks.get_ptr_mut(number % LOCKS as u32)?;
    // SAFETY: the lock is a map's, and is given back.
    unsafe {
        lock(&raw mut (*place).lock);
        let done = step();
        unlock(&raw mut (*place).lock);
        Some(done)
    }
}

/// The same reference, but what is read through it is read after the load that gave `loaded`. Every
/// architecture keeps to an address dependency, and the compiler cannot see through this one.
#[inline(always)]
pub fn after<T>(value: &T, loaded: u32) -> &T {
    let mut pointer: *const T = value;
    // SAFETY: it adds zero.
    unsafe {
        core::arch::asm!(
            "{zero} &= 0",
            "{pointer} += {zero}",
            zero = inout(reg) u64::from(loaded) => _,
            pointer = inout(reg) pointer,
        );
        &*pointer
    }
}

/// Earlier loads come before all later accesses, and earlier stores before later stores.
#[inline(always)]
pub fn fence() {
    if IS_WEAKLY_ORDERED.load() != 0 {
        socklb_fence();
    }
}

/// In the kernel's memory model, an unlock that a lock follows gives that order. Global, so that it
/// is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_fence() -> u64 {
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    locked(cpu, || ());
    locked(cpu, || ());
    0
}
