//! The few `bpf` calls that tests and benchmarks make themselves. Attributes are written as 64-bit words.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
};

use anyhow::Result;

const CREATE: i32 = 0;
const LOOKUP: i32 = 1;
const LOAD: i32 = 5;
const PIN: i32 = 6;
const GET: i32 = 7;
const ATTACH: i32 = 8;
const TEST_RUN: i32 = 10;
const ENABLE_STATISTICS: i32 = 32;
const CHECKSUM_COMPLETE: u64 = 4;

fn call(command: i32, attr: &mut [u64]) -> io::Result<i32> {
    // SAFETY: every caller's pointers outlive the call, and come with their buffers' sizes.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn pair(low: impl TryInto<u32>, high: impl TryInto<u32>) -> u64 {
    u64::from(low.try_into().unwrap_or(0)) | u64::from(high.try_into().unwrap_or(0)) << 32
}

fn descriptor(command: i32, attr: &mut [u64]) -> Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(call(command, attr)?) })
}

pub fn load(attr: &mut [u64]) -> Result<OwnedFd> {
    descriptor(LOAD, attr)
}

/// A map of that `kind`, with keys and values of these sizes.
pub fn create(kind: u32, [key, value]: [usize; 2], entries: u32, flags: u32) -> Result<OwnedFd> {
    descriptor(CREATE, &mut [pair(kind, key), pair(value, entries), pair(flags, 0)])
}

/// The map that an array of maps has at `index`.
pub fn inner_map(outer: &OwnedFd, index: u32) -> Result<OwnedFd> {
    const BY_ID: i32 = 14;
    let (key, mut id) = ([index], [0_u32]);
    call(LOOKUP, &mut [pair(outer.as_raw_fd(), 0), key.as_ptr() as u64, id.as_mut_ptr() as u64])?;
    descriptor(BY_ID, &mut [pair(id[0], 0), 0])
}

pub fn open(path: &Path) -> Result<OwnedFd> {
    descriptor(GET, &mut [CString::new(path.as_os_str().as_bytes())?.as_ptr() as u64, 0])
}

pub fn pin(object: &OwnedFd, path: &Path) -> Result<()> {
    Ok(call(
        PIN,
        &mut [
            CString::new(path.as_os_str().as_bytes())?.as_ptr() as u64,
            pair(object.as_raw_fd(), 0),
        ],
    )
    .map(drop)?)
}

/// The source lines that a program still has, now that the verifier has removed dead code. Each is
/// an instruction's offset, its file's name and its text as offsets into BTF, and its line and column.
pub fn lines(program: BorrowedFd<'_>) -> Result<Vec<[u32; 4]>> {
    const INFO: i32 = 15;
    /// In `bpf_prog_info`, the words that end in `nr_line_info` and in `line_info_rec_size`.
    const COUNT: usize = 18;
    const SIZE: usize = 21;
    let (mut lines, mut info) = (vec![[0; 4]; 1 << 16], [0; SIZE + 1]);
    (info[COUNT], info[COUNT + 1]) = (pair(0, lines.len()), lines.as_mut_ptr() as u64);
    info[SIZE] = pair(0, size_of_val(&lines[0]));
    call(INFO, &mut [pair(program.as_raw_fd(), size_of_val(&info)), info.as_mut_ptr() as u64])?;
    lines.truncate((info[COUNT] >> 32) as usize);
    Ok(lines)
}

/// The leading words of an array's element.
pub fn element<const N: usize>(array: &OwnedFd, index: u32) -> Result<[u64; N]> {
    const INFO: i32 = 15;
    const ARRAY: u32 = 2;
    let mut shape = [0_u32; 4];
    call(INFO, &mut [pair(array.as_raw_fd(), size_of_val(&shape)), shape.as_mut_ptr() as u64])?;
    let [kind, _, _, value_size] = shape;
    anyhow::ensure!(kind == ARRAY, "it is no array");
    let (key, mut value) = ([index], vec![0_u64; N.max(value_size.div_ceil(8) as usize)]);
    call(
        LOOKUP,
        &mut [pair(array.as_raw_fd(), 0), key.as_ptr() as u64, value.as_mut_ptr() as u64],
    )?;
    Ok(std::array::from_fn(|word| value[word]))
}

/// The kernel times every program until this is dropped.
pub fn enable_statistics() -> Result<OwnedFd> {
    descriptor(ENABLE_STATISTICS, &mut [0])
}

pub fn attach_first_at_ingress(program: &OwnedFd, interface: u32) -> Result<()> {
    const TCX_INGRESS: u32 = 46;
    const BEFORE: u32 = 8;
    Ok(call(ATTACH, &mut [pair(interface, program.as_raw_fd()), pair(TCX_INGRESS, BEFORE)])
        .map(drop)?)
}

/// Runs a TC program on a frame, as if on an interface of this thread's namespace. Nothing is
/// sent. Returns the verdict and the frame as the program left it.
/// With `whole_sum`, the frame comes with a network card's sum of it, which must still be right after.
pub fn test_run(
    program: &OwnedFd,
    interface: u32,
    frame: &[u8],
    whole_sum: bool,
) -> io::Result<(i32, Vec<u8>)> {
    let (mut out, mut context) = (vec![0; frame.len() + 128], [0_u32; 11]);
    context[10] = interface;
    let mut attr = [
        pair(program.as_raw_fd(), 0),
        pair(frame.len(), out.len()),
        frame.as_ptr() as u64,
        out.as_mut_ptr() as u64,
        0,
        pair(size_of_val(&context), 0),
        context.as_ptr() as u64,
        0,
        if whole_sum { CHECKSUM_COMPLETE } else { 0 },
    ];
    call(TEST_RUN, &mut attr)?;
    out.truncate((attr[1] >> 32) as usize);
    Ok(((attr[0] >> 32) as i32, out))
}
