//! A channel that can be waited on together with sockets.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
};

use nix::sys::eventfd::{EfdFlags, EventFd};

pub fn channel<T>() -> io::Result<(Sender<T>, Receiver<T>)> {
    let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Sender { sender, bell: bell.clone() }, Receiver { receiver, bell }))
}

pub struct Sender<T> {
    sender: mpsc::Sender<T>,
    bell: Arc<EventFd>,
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), bell: self.bell.clone() }
    }
}

impl<T> Sender<T> {
    /// Does nothing once the receiver is gone.
    pub fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            let _ = self.bell.write(1);
        }
    }
}

pub struct Receiver<T> {
    receiver: mpsc::Receiver<T>,
    bell: Arc<EventFd>,
}

impl<T> Receiver<T> {
    pub fn take(&self) -> Vec<T> {
        let _ = self.bell.read();
        self.receiver.try_iter().collect()
    }
}

impl<T> AsFd for Receiver<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
