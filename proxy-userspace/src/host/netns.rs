//! Work in another network namespace, which needs CAP_SYS_ADMIN.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd as _, unix::net::UnixDatagram},
    path::Path,
    thread,
};

use nix::{
    errno::Errno,
    sched::{CloneFlags, setns},
};

pub const OURS: &str = "/proc/self/ns/net";

/// On a thread of its own, so that no other can be left in a pod's namespace.
pub fn within<T: Send>(
    namespace: &Path,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let enter = || {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
        work()
    };
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, enter)?
            .join()
            .map_err(|_| io::ErrorKind::Other)?
    })
}

/// What the programs know a namespace by. It needs Linux 5.14.
pub fn cookie(namespace: &Path) -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = within(namespace, UnixDatagram::unbound)?;
    let (fd, mut cookie, mut length) = (socket.as_raw_fd(), 0_u64, size_of::<u64>() as u32);
    // SAFETY: the value has that length.
    let status = unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &mut length,
        )
    };
    Ok(Errno::result(status).map(|_| cookie)?)
}
