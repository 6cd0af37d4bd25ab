//! The `bpf` system calls that aya 0.14 lacks. Each says why it is here.

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_link_info, bpf_prog_info};

/// Runs `command` with the attributes that `fill` sets, and returns them as the kernel left them.
///
/// # Safety
/// Each pointer that `fill` sets must be valid for what the kernel does with it under `command`.
pub(super) unsafe fn bpf(
    command: bpf_cmd,
    fill: impl FnOnce(&mut bpf_attr),
) -> (io::Result<i32>, bpf_attr) {
    // SAFETY: it is a union of integers.
    let mut attr: bpf_attr = unsafe { mem::zeroed() };
    fill(&mut attr);
    // SAFETY: `attr` is writable for its size, and the caller answers for what it points to.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>())
    };
    (if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }, attr)
}

fn raw(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

/// Swaps a link's program atomically. aya has no link update for cgroup programs.
pub fn link_update(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let fill = |attr: &mut bpf_attr| {
        attr.link_update.link_fd = raw(link);
        attr.link_update.__bindgen_anon_1.new_prog_fd = raw(program);
    };
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, fill) }.0.map(drop)
}

/// Detaches a link, whoever else holds it open. aya only closes its own descriptor.
pub fn link_detach(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, |attr| attr.link_detach.link_fd = raw(link)) }
        .0
        .map(drop)
}

/// Empties a place in an array of maps. aya can only fill one.
pub fn clear_place(holder: BorrowedFd<'_>, place: u32) -> io::Result<()> {
    let fill = |attr: &mut bpf_attr| {
        attr.__bindgen_anon_2.map_fd = raw(holder);
        attr.__bindgen_anon_2.key = &raw const place as u64;
    };
    // SAFETY: an array's key is a `u32`, and this one outlives the call.
    unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, fill) }.0.map(drop)
}

/// A query: aya's `LinkInfo` does not say what a link is attached to.
pub fn link_info(link: BorrowedFd<'_>) -> io::Result<bpf_link_info> {
    // SAFETY: it is all integers, and with its pointers zero the kernel writes nowhere else.
    unsafe { info(link, |_| {}) }
}

/// A query: aya lists a program's maps only after opening it by id, which needs CAP_SYS_ADMIN.
pub fn map_ids(program: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    // The verifier allows a program no more.
    let mut ids = vec![0_u32; 64];
    let (map_ids, nr_map_ids) = (ids.as_mut_ptr() as u64, ids.len() as u32);
    let ask = |it: &mut bpf_prog_info| (it.map_ids, it.nr_map_ids) = (map_ids, nr_map_ids);
    // SAFETY: it is all integers, and its one pointer comes with its buffer's length.
    let found = unsafe { info(program, ask) }?;
    ids.truncate(found.nr_map_ids as usize);
    Ok(ids)
}

/// # Safety
/// Any bytes must be a valid `T`, and each pointer that `ask` sets must be valid.
unsafe fn info<T>(object: BorrowedFd<'_>, ask: impl FnOnce(&mut T)) -> io::Result<T> {
    // Never moved, which would lose its padding's zeros. An older kernel refuses anything else there.
    let mut asked = mem::MaybeUninit::<T>::zeroed();
    // SAFETY: by the caller's promise.
    ask(unsafe { asked.assume_init_mut() });
    let fill = |attr: &mut bpf_attr| {
        attr.info.bpf_fd = raw(object);
        attr.info.info_len = size_of::<T>() as u32;
        attr.info.info = asked.as_mut_ptr() as u64;
    };
    // SAFETY: the kernel writes at most `info_len` bytes there, and the caller answers for the rest.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, fill) }.0?;
    // SAFETY: as above.
    Ok(unsafe { asked.assume_init() })
}

/// What programs are attached to.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    Interface(u32),
}

/// The ids of the programs on a hook, in the order in which they run. A query: aya has none for
/// cgroups, and that for tcx needs CAP_SYS_ADMIN.
pub fn attached_programs(target: Target<'_>, point: bpf_attach_type) -> io::Result<Vec<u32>> {
    // The kernel allows no more on one hook.
    let mut ids = vec![0_u32; 64];
    let fill = |attr: &mut bpf_attr| {
        match target {
            Target::Cgroup(cgroup) => attr.query.__bindgen_anon_1.target_fd = raw(cgroup),
            Target::Interface(index) => attr.query.__bindgen_anon_1.target_ifindex = index,
        }
        attr.query.attach_type = point as u32;
        attr.query.prog_ids = ids.as_mut_ptr() as u64;
        attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
    };
    // SAFETY: the kernel writes at most `prog_cnt` ids, and then their number in its place.
    let count = unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_QUERY, fill);
        result.map(|_| attr.query.__bindgen_anon_2.prog_cnt)?
    };
    ids.truncate(count as usize);
    Ok(ids)
}

/// Opens a pin of any kind. aya keeps a link's descriptor to itself, and the calls above need it.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fill = |attr: &mut bpf_attr| attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path is a C string that outlives the call, and nothing else owns the descriptor.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET, fill).0.map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Puts back a link's pin. aya gives a link up when it fails to pin it, so it cannot try again.
pub fn pin_again(link: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let fill = |attr: &mut bpf_attr| {
        attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        attr.__bindgen_anon_4.bpf_fd = raw(link);
    };
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, fill) }.0.map(drop)
}
