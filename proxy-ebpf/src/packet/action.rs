//! What a TC program tells the kernel to do with a packet.

use proxy_common::{Counter, SocketAddress};

use crate::{
    log::{self, Event},
    maps,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Action {
    /// The next program runs, if there is one.
    Next = -1,
    Drop = 2,
    Redirect = 7,
}

impl Action {
    /// From what a helper that redirects has returned.
    #[inline(always)]
    pub fn of_redirect(code: i64) -> Self {
        if code == Self::Redirect as i64 { Self::Redirect } else { Self::Drop }
    }

    /// As a global function returns it.
    #[inline(always)]
    pub fn code(self) -> u64 {
        self as i32 as u64
    }

    #[inline(always)]
    pub fn of_code(code: u64) -> Self {
        if code as i32 == Self::Next as i32 { Self::Next } else { Self::of_redirect(code as i64) }
    }
}

#[inline(always)]
pub fn dropped(counter: Counter) -> Action {
    maps::count(counter);
    Action::Drop
}

/// Drops a packet that should have been served.
#[inline(always)]
pub fn failed(event: Event, to: &SocketAddress) -> Action {
    log::report(event, to);
    Action::Drop
}
