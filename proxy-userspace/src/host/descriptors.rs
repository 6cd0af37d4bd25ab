//! Other processes' sockets, found through `/proc` and borrowed through a pidfd.

use std::{collections::HashMap, io, os::fd::RawFd};

use anyhow::{Result, ensure};
use procfs::process::{FDTarget, Process};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::Socket;

use super::processes::{self, SYS_PTRACE};

/// `CAP_DAC_OVERRIDE` or `CAP_DAC_READ_SEARCH`. Only its owner may otherwise list `/proc/PID/fd`.
const READ_ANY_DIRECTORY: u64 = 0b110;

/// By their inodes.
pub fn sockets_of(process: &Process) -> HashMap<u64, RawFd> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| {
            if let FDTarget::Socket(inode) = entry.target { Some((inode, entry.fd)) } else { None }
        })
        .collect()
}

/// A copy of the descriptor, unless it has been closed or reused since it had this inode.
pub fn borrow(process: i32, fd: RawFd, inode: u64) -> io::Result<Socket> {
    let process =
        pidfd_open(Pid::from_raw(process).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    let socket = pidfd_getfd(process, fd, PidfdGetfdFlags::empty())?;
    let is_same = nix::sys::stat::fstat(&socket)?.st_ino == inode;
    is_same.then(|| socket.into()).ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// Tries it on some other processes, with a descriptor that cannot exist. `we` begins the error.
pub fn can_borrow(we: &str) -> Result<()> {
    ensure!(processes::may(SYS_PTRACE), "{we} may not use other processes' sockets");
    ensure!(processes::may(READ_ANY_DIRECTORY), "{we} may not list other users' sockets");
    ensure!(
        processes::others()?.into_iter().any(|pid| borrow(pid as i32, RawFd::MAX, 0)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EBADF))),
        "AppArmor, SELinux or seccomp keeps {we} from other processes' sockets"
    );
    Ok(())
}
